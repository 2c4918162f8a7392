//! Turns the node's status into Prometheus metrics, which the `prometheus` crate encodes as text.
//!
//! Metrics and labels may be added; none is renamed or removed. The engine keeps all the counters,
//! so each page is built from a snapshot and the crate's registry is not used.

use std::collections::BTreeMap;
use std::fmt::Display;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use senic_ipc::latency::{Latency, RailLatency};
use senic_ipc::status::{Path, Peer, Rail, State, Status, Traffic};

/// The upper bounds of the round-trip histogram's buckets. The encoder adds the `+Inf` bucket.
const RTT_BUCKETS_US: [u64; 16] = [
    5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000,
    1_000_000,
];

/// What can limit a path's sending rate: the values of the label `by` of `senic_path_limited`.
const LIMITS: [&str; 4] = ["network", "receiver", "application", "cpu"];

type Labels = Vec<LabelPair>;

/// One metric that has a sample for each object of type `T`: the end of its name, its help text,
/// and a function that reads its value. An object whose value is `None` gets no sample.
type Definition<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const NODE: [Definition<Status>; 5] = [
    ("channels", "Open channels on this node.", |node| count(node.channels)),
    ("listeners", "Ports on this node that have a listener.", |node| count(node.listeners.len())),
    ("filter_rules", "Filter rules on this node.", |node| count(node.rules)),
    ("list_serial", "The serial of the signed membership list in force.", |node| {
        total(node.list.as_ref()?.serial)
    }),
    ("mistakes", "Mistakes in this node's configuration or list.", |node| {
        count(node.mistakes.len())
    }),
];

const RAIL: [Definition<Rail>; 8] = [
    ("enabled", "Whether the rail is enabled.", |rail| flag(rail.enabled)),
    ("speed_bytes", "The rail's link speed, in bytes per second.", |rail| {
        Some(f64::from(rail.speed_mbit_s?) * 125e3)
    }),
    (
        "load_ratio",
        "The recent share of time in which the rail's busiest worker had work.",
        |rail| Some(rail.load),
    ),
    ("nic_errors_total", "Packets with errors, as the rail's driver counts them.", |rail| {
        total(rail.nic_errors?)
    }),
    ("nic_drops_total", "Packets that the rail's driver or the kernel dropped.", |rail| {
        total(rail.nic_drops?)
    }),
    ("ring_drops_total", "Packets that found a ring or socket buffer of the rail full.", |rail| {
        total(rail.ring_drops?)
    }),
    (
        "xdp_proven",
        "Whether full-size frames have gone both ways in the rail's XDP mode.",
        |rail| flag(rail.xdp.as_ref()?.proven),
    ),
    (
        "xdp_kernel_packets_total",
        "Packets that the rail received by the kernel's socket, not by AF_XDP.",
        |rail| total(rail.xdp.as_ref()?.kernel_packets),
    ),
];

const PEER: [Definition<Peer>; 3] = [
    ("up", "Whether any path to the peer is up.", |peer| flag(peer.state == State::Up)),
    ("handshakes_total", "Handshakes completed with the peer.", |peer| total(peer.handshakes)),
    ("list_differs", "Whether the peer's list of peers differs from this node's.", |peer| {
        flag(peer.peer_list_differs)
    }),
];

const PATH: [Definition<Path>; 6] = [
    ("up", "Whether the path's packets are acknowledged.", |path| flag(path.state == State::Up)),
    ("slow", "Whether the path has lately been far slower than another to the peer.", |path| {
        flag(path.slow)
    }),
    ("lossy", "Whether the path has lately kept losing packets, in either direction.", |path| {
        flag(path.lossy)
    }),
    ("window_bytes", "The path's congestion window: bytes that may be in flight.", |path| {
        count(path.window?)
    }),
    ("packet_size_bytes", "The largest UDP payload known to get through the path.", |path| {
        count(path.packet_size)
    }),
    (
        "max_packet_size_bytes",
        "The largest UDP payload that both of the path's rails take.",
        |path| count(path.max_packet_size),
    ),
];

/// The counters that both rails and paths have. In a help text, `{subject}` stands for "rail" or
/// "path".
const TRAFFIC: [Definition<Traffic>; 4] = [
    ("sent_bytes_total", "Bytes of UDP payload sent on the {subject}.", |traffic| {
        total(traffic.tx_bytes)
    }),
    ("received_bytes_total", "Bytes of UDP payload received on the {subject}.", |traffic| {
        total(traffic.rx_bytes)
    }),
    ("lost_bytes_total", "Bytes of UDP payload sent on the {subject} and lost.", |traffic| {
        total(traffic.lost_bytes)
    }),
    (
        "retransmits_total",
        "Packets on the {subject} that carried retransmitted bytes.",
        |traffic| total(traffic.retransmits),
    ),
];

fn total(value: u64) -> Option<f64> {
    Some(value as f64)
}

fn count(value: usize) -> Option<f64> {
    total(value as u64)
}

fn flag(value: bool) -> Option<f64> {
    total(value.into())
}

/// Returns the body of the response to `GET /metrics`. `latency` must hold running totals, since a
/// Prometheus histogram is cumulative.
pub(crate) fn render(status: &Status, latency: &Latency) -> prometheus::Result<String> {
    let mut page = Page::default();
    let node = labels(&[("node", &status.name), ("release", &status.release)]);
    page.add_values("info", "This node's name and senic release, as labels.", [(node, 1.0)]);
    page.add_table(None, &NODE, &[(Labels::new(), status)]);
    let drops = status.drops.iter().map(|(why, &count)| (labels(&[("reason", why)]), count as f64));
    page.add_values("dropped_packets_total", "Packets that senic dropped, by reason.", drops);
    add_rails(&mut page, status);
    add_peers(&mut page, &status.peers);
    page.add_family(
        "rail_rtt_seconds",
        "Round-trip times of the rail's paths.",
        MetricType::HISTOGRAM,
        latency.rails.iter().map(rtt_histogram).collect(),
    );
    TextEncoder::new().encode_to_string(&page.families)
}

fn add_rails(page: &mut Page, Status { rails, absent_rails, .. }: &Status) {
    let rail_label = |name: &String| labels(&[("rail", name)]);
    let open = rails.iter().map(|rail| (&rail.name, f64::from(rail.link_up)));
    let absent = absent_rails.iter().map(|rail| (&rail.interface, 0.0));
    // The map leaves one sample for each name, as several absent rails may share an interface.
    let up = BTreeMap::from_iter(open.chain(absent));
    let up = up.into_iter().map(|(name, value)| (rail_label(name), value));
    page.add_values("rail_up", "Whether the rail is open and has a link.", up);
    let info = rails.iter().map(|Rail { name, backend, mode, .. }| {
        (labels(&[("rail", name), ("backend", backend), ("mode", mode)]), 1.0)
    });
    page.add_values("rail_info", "The rail's backend and mode, as labels.", info);
    let events = rails.iter().flat_map(|Rail { name, xdp, .. }| {
        let statistics = xdp.iter().flat_map(|xdp| &xdp.statistics);
        statistics
            .map(move |(kind, &count)| (labels(&[("rail", name), ("event", kind)]), count as f64))
    });
    let help = "The kernel's XDP_STATISTICS for the rail's AF_XDP sockets.";
    page.add_values("rail_xdp_events_total", help, events);
    let rails = Vec::from_iter(rails.iter().map(|rail| (rail_label(&rail.name), rail)));
    page.add_table(Some("rail"), &RAIL, &rails);
    let traffic = rails.into_iter().map(|(labels, rail)| (labels, &rail.traffic));
    page.add_table(Some("rail"), &TRAFFIC, &Vec::from_iter(traffic));
}

/// Adds the metrics of the peers and of their paths.
fn add_peers(page: &mut Page, peers: &[Peer]) {
    let labelled = peers.iter().map(|peer| (labels(&[("peer", &peer.name)]), peer));
    page.add_table(Some("peer"), &PEER, &Vec::from_iter(labelled));
    let info = peers.iter().filter_map(|Peer { name, release, .. }| {
        Some((labels(&[("peer", name), ("release", release.as_ref()?)]), 1.0))
    });
    page.add_values("peer_info", "The peer's senic release, as a label.", info);

    let mut paths = Vec::new();
    for peer in peers {
        for path @ Path { rail, worker, address, port, .. } in &peer.paths {
            let labels = labels(&[
                ("peer", &peer.name),
                ("rail", rail),
                ("worker", worker),
                ("address", address),
                ("port", port),
            ]);
            paths.push((labels, path));
        }
    }
    page.add_table(Some("path"), &PATH, &paths);
    let limits = paths.iter().flat_map(|(path_labels, path)| {
        LIMITS.map(|limit| {
            let labels = [path_labels.clone(), labels(&[("by", &limit)])].concat();
            (labels, f64::from(path.limit == limit))
        })
    });
    let help = "Whether the cause in the label `by` has lately kept the path from sending more.";
    page.add_values("path_limited", help, limits);
    let traffic = paths.into_iter().map(|(labels, path)| (labels, &path.traffic));
    page.add_table(Some("path"), &TRAFFIC, &Vec::from_iter(traffic));
}

/// Sorts one rail's round-trip times into [`RTT_BUCKETS_US`], in seconds.
fn rtt_histogram(RailLatency { rail, rtt_ns }: &RailLatency) -> Metric {
    let count_up_to = |bound_ns| {
        rtt_ns.iter().filter(|&&(time, _)| time <= bound_ns).map(|&(_, count)| count).sum()
    };
    let buckets = RTT_BUCKETS_US.map(|bound_us| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound_us as f64 / 1e6);
        bucket.set_cumulative_count(count_up_to(1000 * bound_us));
        bucket
    });
    // `Iterator::sum` would give -0 for a rail without samples.
    let sum_ns = rtt_ns.iter().fold(0.0, |sum, &(time, count)| sum + time as f64 * count as f64);
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets.into());
    histogram.set_sample_count(count_up_to(u64::MAX));
    histogram.set_sample_sum(sum_ns / 1e9);
    let mut metric = Metric::from_label(labels(&[("rail", rail)]));
    metric.set_histogram(histogram);
    metric
}

/// Makes labels from pairs of a name and a value. The encoder keeps their order.
fn labels(pairs: &[(&str, &dyn Display)]) -> Labels {
    let label = |&(name, value): &(&str, &dyn Display)| {
        let mut label = LabelPair::default();
        label.set_name(name.into());
        label.set_value(value.to_string());
        label
    };
    pairs.iter().map(label).collect()
}

/// The metric families of one scrape, in the order in which they are written.
#[derive(Default)]
struct Page {
    families: Vec<MetricFamily>,
}

impl Page {
    /// Adds a family for each definition, with a sample for each labelled object. `subject` is the
    /// kind of object, and starts each name; the node's own metrics have `None`.
    fn add_table<T>(
        &mut self,
        subject: Option<&str>,
        definitions: &[Definition<T>],
        objects: &[(Labels, &T)],
    ) {
        let prefix = subject.map(|subject| format!("{subject}_")).unwrap_or_default();
        for (name, help, value) in definitions {
            let help = help.replace("{subject}", subject.unwrap_or("node"));
            let samples = objects
                .iter()
                .filter_map(|(labels, object)| Some((labels.clone(), value(object)?)));
            self.add_values(&format!("{prefix}{name}"), &help, samples);
        }
    }

    /// Adds a family of counters if `name` ends in `_total`, and otherwise a family of gauges.
    fn add_values(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let metrics = samples.into_iter().map(|(labels, value)| {
            let mut metric = Metric::from_label(labels);
            if kind == MetricType::COUNTER {
                let mut counter = Counter::default();
                counter.set_value(value);
                metric.set_counter(counter);
            } else {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                metric.set_gauge(gauge);
            }
            metric
        });
        self.add_family(name, help, kind, metrics.collect());
    }

    /// Adds the family `senic_{name}`, unless it has no sample: the encoder refuses an empty family.
    fn add_family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(format!("senic_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.families.push(family);
    }
}
