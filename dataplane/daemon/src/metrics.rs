//! The status in Prometheus's text format. Metrics and labels may be added; none is renamed or removed.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use senic_ipc::latency::Latency;
use senic_ipc::status::{Path, Peer, Rail, State, Status, Traffic};

/// The upper bounds of the histogram's buckets.
const BUCKETS_US: [u64; 16] = [
    5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000,
    1_000_000,
];

const LIMITS: [&str; 4] = ["network", "receiver", "application", "cpu"];

/// Its name after the prefix, its help, and its value for one object if that has any.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const NODE: [Metric<Status>; 3] = [
    ("channels", "Open channels.", |node| count(node.channels)),
    ("listeners", "Ports that have a listener.", |node| count(node.listeners.len())),
    ("filter_rules", "Filter rules.", |node| count(node.rules)),
];

const RAIL: [Metric<Rail>; 8] = [
    ("enabled", "Whether it may be used.", |rail| flag(rail.enabled)),
    ("speed_bytes", "Its link's speed, per second.", |rail| {
        Some(f64::from(rail.speed_mbit_s?) * 125e3)
    }),
    ("load_ratio", "The recent share of time in which its busiest worker had work.", |rail| {
        Some(rail.load)
    }),
    ("nic_errors_total", "Packets with errors, as its driver counts them.", |rail| {
        total(rail.nic_errors?)
    }),
    ("nic_drops_total", "Packets that its driver or the kernel dropped.", |rail| {
        total(rail.nic_drops?)
    }),
    ("ring_drops_total", "Packets that found a worker's ring full.", |rail| {
        total(rail.ring_drops?)
    }),
    ("xdp_proven", "Whether full-size frames have gone both ways in its XDP mode.", |rail| {
        flag(rail.xdp.as_ref()?.proven)
    }),
    (
        "xdp_kernel_packets_total",
        "Packets that came by the kernel's socket, not by AF_XDP.",
        |rail| total(rail.xdp.as_ref()?.kernel_packets),
    ),
];

const PEER: [Metric<Peer>; 3] = [
    ("up", "Whether any of its paths is up.", |peer| flag(peer.state == State::Up)),
    ("handshakes_total", "Completed handshakes.", |peer| total(peer.handshakes)),
    ("list_differs", "Whether its list of peers differs from ours.", |peer| {
        flag(peer.peer_list_differs)
    }),
];

const PATH: [Metric<Path>; 4] = [
    ("up", "Whether its packets are acknowledged.", |path| flag(path.state == State::Up)),
    ("window_bytes", "What it may have in flight.", |path| count(path.window?)),
    ("packet_size_bytes", "The largest UDP payload that gets through.", |path| {
        count(path.packet_size)
    }),
    ("max_packet_size_bytes", "The largest that both rails take.", |path| {
        count(path.max_packet_size)
    }),
];

const TRAFFIC: [Metric<Traffic>; 4] = [
    ("sent_bytes_total", "UDP payload sent.", |traffic| total(traffic.tx_bytes)),
    ("received_bytes_total", "UDP payload received.", |traffic| total(traffic.rx_bytes)),
    ("lost_bytes_total", "UDP payload that was sent and lost.", |traffic| {
        total(traffic.lost_bytes)
    }),
    ("retransmits_total", "Packets that carried bytes again.", |traffic| {
        total(traffic.retransmits)
    }),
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

pub(crate) fn render(status: &Status, latency: &Latency) -> String {
    let mut page = Page::default();
    let node = labels(&[("node", &status.name), ("release", &status.release)]);
    page.family("info", "This node's name and release.", [(node, 1.0)]);
    page.table("", &NODE, &[(String::new(), status)]);
    let drops = status.drops.iter().map(|(why, &count)| (labels(&[("reason", why)]), count as f64));
    page.family("dropped_packets_total", "Packets that senic dropped.", drops);
    rails(&mut page, status);
    peers(&mut page, &status.peers);
    round_trips(&mut page, latency);
    page.0
}

fn rails(page: &mut Page, Status { rails, absent_rails, .. }: &Status) {
    let of = |name: &String| labels(&[("rail", name)]);
    let up = rails.iter().map(|rail| (of(&rail.name), f64::from(rail.link_up)));
    let absent = absent_rails.iter().map(|rail| (of(&rail.interface), 0.0));
    page.family(
        "rail_up",
        "Whether it is open and has a link.",
        BTreeMap::from_iter(up.chain(absent)),
    );
    let info = |Rail { name, backend, mode, .. }: &Rail| {
        (labels(&[("rail", name), ("backend", backend), ("mode", mode)]), 1.0)
    };
    page.family("rail_info", "How it moves packets.", rails.iter().map(info));
    let events = rails.iter().flat_map(|Rail { name, xdp, .. }| {
        let statistics = xdp.iter().flat_map(|xdp| &xdp.statistics);
        statistics
            .map(move |(kind, &count)| (labels(&[("rail", name), ("event", kind)]), count as f64))
    });
    page.family("rail_xdp_events_total", "The kernel's XDP_STATISTICS for its sockets.", events);
    let rails = Vec::from_iter(rails.iter().map(|rail| (of(&rail.name), rail)));
    page.table("rail_", &RAIL, &rails);
    let traffic = rails.into_iter().map(|(labels, rail)| (labels, &rail.traffic));
    page.table("rail_", &TRAFFIC, &Vec::from_iter(traffic));
}

fn peers(page: &mut Page, peers: &[Peer]) {
    let named = peers.iter().map(|peer| (labels(&[("peer", &peer.name)]), peer));
    page.table("peer_", &PEER, &Vec::from_iter(named));
    let info = |Peer { name, release, .. }: &Peer| {
        Some((labels(&[("peer", name), ("release", release.as_ref()?)]), 1.0))
    };
    page.family("peer_info", "Its release.", peers.iter().filter_map(info));

    let mut paths = Vec::new();
    for Peer { name, paths: own, .. } in peers {
        for path @ Path { rail, worker, address, port, .. } in own {
            let names = [
                ("peer", name as &dyn Display),
                ("rail", rail),
                ("worker", worker),
                ("address", address),
                ("port", port),
            ];
            paths.push((labels(&names), path));
        }
    }
    page.table("path_", &PATH, &paths);
    let limits = paths.iter().flat_map(|(labels, path)| {
        LIMITS.map(|limit| (format!("{labels},by=\"{limit}\""), f64::from(path.limit == limit)))
    });
    page.family("path_limited", "Whether this has lately kept it from sending more.", limits);
    let traffic = paths.into_iter().map(|(labels, path)| (labels, &path.traffic));
    page.table("path_", &TRAFFIC, &Vec::from_iter(traffic));
}

fn round_trips(page: &mut Page, latency: &Latency) {
    page.head("rail_rtt_seconds", "histogram", "Round-trip times of its paths.");
    for rail in &latency.rails {
        let (labels, times) = (labels(&[("rail", &rail.rail)]), rail.rtt_ns.iter());
        let up_to = |bound| {
            times.clone().filter(|&&(time, _)| time <= bound).map(|bin| bin.1).sum::<u64>() as f64
        };
        let bounds = BUCKETS_US.map(|bound| ((bound as f64 / 1e6).to_string(), 1000 * bound));
        for (text, bound) in bounds.into_iter().chain([("+Inf".into(), u64::MAX)]) {
            page.sample(
                "rail_rtt_seconds_bucket",
                &format!("{labels},le=\"{text}\""),
                up_to(bound),
            );
        }
        let sum = times.clone().fold(0.0, |sum, &(time, count)| sum + time as f64 * count as f64);
        page.sample("rail_rtt_seconds_sum", &labels, sum / 1e9);
        page.sample("rail_rtt_seconds_count", &labels, up_to(u64::MAX));
    }
}

fn labels(pairs: &[(&str, &dyn Display)]) -> String {
    let escape =
        |value: String| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs =
        pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value.to_string())));
    Vec::from_iter(pairs).join(",")
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each object comes with its labels.
    fn table<T>(&mut self, prefix: &str, metrics: &[Metric<T>], objects: &[(String, &T)]) {
        for (name, help, value) in metrics {
            let samples =
                objects.iter().filter_map(|(labels, object)| Some((labels, value(object)?)));
            self.family(&format!("{prefix}{name}"), help, samples);
        }
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, f64)>,
    ) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        samples.into_iter().for_each(|(labels, value)| self.sample(name, labels.as_ref(), value));
    }

    fn head(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP senic_{name} {help}\n# TYPE senic_{name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        let _ = match labels {
            "" => writeln!(self.0, "senic_{name} {value}"),
            _ => writeln!(self.0, "senic_{name}{{{labels}}} {value}"),
        };
    }
}
