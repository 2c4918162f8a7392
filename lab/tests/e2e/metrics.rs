//! The Prometheus endpoint, and the alerts and the dashboard that use its metrics.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use senic_lab::{Layout, Setup, wait_until};

use crate::{Cluster, MIB, SOON, source};

/// Where node 0's daemon serves its metrics, inside the node's namespace.
const ADDRESS: &str = "127.0.0.1:9364";

impl Cluster {
    /// Opens a TCP connection to node 0's metrics endpoint.
    fn connect_to_metrics(&self) -> anyhow::Result<TcpStream> {
        self.lab.nodes[0].namespace()?.run(|| Ok(TcpStream::connect(ADDRESS)?))
    }

    /// Sends raw bytes to the metrics endpoint, and returns as much of the response as arrives.
    fn http(&self, request: &[u8]) -> String {
        let (mut client, mut response) = (self.connect_to_metrics().unwrap(), String::new());
        // Errors are ignored, because the server may reset the connection when it rejects a
        // request.
        let _ = (client.write_all(request), client.read_to_string(&mut response));
        response
    }

    /// Fetches `/metrics`, and returns the body of the response.
    fn scrape(&self) -> String {
        let response = self.http(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n");
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        response.split_once("\r\n\r\n").unwrap().1.into()
    }
}

/// Returns the value of one series on a metrics page. `series` is the name with its labels.
fn value(page: &str, series: &str) -> f64 {
    let found = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    found.unwrap_or_else(|| panic!("no {series} in\n{page}")).parse().unwrap()
}

#[test]
fn the_metrics_pass_promtool_and_hold_all_that_the_alerts_and_the_dashboard_name() {
    let Some(cluster) = Cluster::wired(Layout::default()) else { return };
    let mut cluster = cluster.start(|_| Setup::new("xdp", ""));
    assert!(cluster.connect_to_metrics().is_err());
    cluster.daemons[0].stop().unwrap();
    cluster.sh(0, r#"ip link set r1 down; ip link set r1 name 'r"\1' up"#);
    let config = cluster.lab.config(0, &Setup::new("xdp", format!("metrics = \"{ADDRESS}\"")));
    cluster.daemons[0] = cluster.lab.start(0, &config.replace("\"r1\"", r#"'r"\1'"#)).unwrap();
    cluster.wait_for_paths(2);
    cluster.send(0, 1, 32 * MIB);

    let page = cluster.scrape();
    let [sent, other] =
        ["r0", r#"r\"\\1"#].map(|rail| format!("senic_rail_sent_bytes_total{{rail=\"{rail}\"}}"));
    assert!(value(&page, &sent) + value(&page, &other) > (32 * MIB) as f64);
    let samples = r#"senic_rail_rtt_seconds_count{rail="r0"}"#;
    assert_eq!(
        value(&page, samples),
        value(&page, r#"senic_rail_rtt_seconds_bucket{rail="r0",le="+Inf"}"#)
    );
    let (file, alerts) = (cluster.lab.file("page"), source("deploy/monitoring/alerts.yml"));
    fs::write(&file, &page).unwrap();
    let promtool = format!("PATH=$PATH:{} promtool", crate::source("target/tools/usr/bin"));
    cluster.sh(0, &format!("{promtool} check metrics < {}", file.display()));

    let dashboard = fs::read_to_string(source("deploy/monitoring/dashboard.json")).unwrap();
    let panels = serde_json::from_str::<serde_json::Value>(&dashboard).unwrap()["panels"].take();
    let queries =
        panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = Vec::from_iter(queries.enumerate().map(|(number, query)| {
        let query = query["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        serde_json::json!({"record": format!("query:{number}"), "expr": query})
    }));
    fs::write(
        &file,
        serde_json::json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string(),
    )
    .unwrap();
    cluster.sh(0, &format!("{promtool} check rules {alerts} {}", file.display()));
    let all = dashboard + &fs::read_to_string(alerts).unwrap();
    let words = all.split(|character: char| !character.is_alphanumeric() && character != '_');
    let named = Vec::from_iter(words.filter(|word| word.starts_with("senic_")));
    assert!(named.len() > 20);
    for name in named {
        assert!(
            page.lines().any(|line| line.split(['{', ' ']).next() == Some(name)),
            "no {name} in\n{page}"
        );
    }

    // A rail's counters outlive its paths, and neither a silent client nor a malformed request
    // blocks a scrape.
    let _silent = cluster.connect_to_metrics().unwrap();
    assert!(cluster.http(b"GET / HTTP/1.0\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(cluster.http(b"\xff\0\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(!cluster.http(&[b'A'; 100_000]).contains("senic_"));
    cluster.daemons[1].stop().unwrap();
    let is_up = |line: &str| line.starts_with("senic_path_up{") && !line.ends_with(" 0");
    let has_no_paths = |page: &String| !page.lines().any(is_up);
    wait_until("the paths to end", SOON, || Some(cluster.scrape()).filter(has_no_paths)).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(2));
    let later = cluster.scrape();
    assert!([&*sent, samples].iter().all(|series| value(&later, series) >= value(&page, series)));
}
