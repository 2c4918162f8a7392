//! The packet filter between the network and the workers. A BPF [`Program`] enforces it at the
//! XDP or tc hook, and a [`SocketFilter`] on kernel sockets and `dpdk` rails. Both know the peers'
//! addresses and the rules.
//!
//! A rule comes from the configuration, or is *live*: added at run time by `senicctl filter`.

mod rules;
pub(crate) mod store;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_config::Config;
use senic_ebpf::Program;
use senic_host::{Capabilities, keep_capabilities};
use senic_ipc::admin::{ListedRule, RuleList};
use senic_nic::{DropCounters, SocketFilter};
use senic_transport::{Instant, KeyChange};
use senic_wire::limits::{MAX_RAILS, MAX_RULES};
use senic_wire::{Action, DropReason, Protocol, Rule, Selector};
use tracing::{error, info};

use self::rules::{Change, Entry, RuleTable};
use self::store::TimedRule;

/// Expired rules are removed this much late, so that rules which expire close together go together.
/// Each removal means rebuilding the socket filters.
const EXPIRY_SLACK: Duration = Duration::from_millis(100);

/// The filter's rules and peers, which it keeps the XDP program's maps in step with.
pub(crate) struct Filter {
    /// The XDP program, or the reason why it is not loaded.
    program: io::Result<Program>,
    /// The addresses of all configured peers. senic's packets from other sources are dropped.
    peers: HashSet<SocketAddr>,
    rules: RuleTable,
    /// The file in which live rules are saved.
    file: PathBuf,
    /// A hand-over has brought other live rules than the file has.
    has_unsaved_rules: bool,
    /// The packets that the socket filters have dropped. The XDP program counts its own.
    drop_counters: DropCounters,
    /// A cache of socket filters by protocol and port, emptied when the rules or the peers change.
    socket_filters: HashMap<(Protocol, u16), Arc<SocketFilter>>,
}

impl Filter {
    /// Builds the filter from the configuration and the saved live rules. Unless `load_xdp` is set,
    /// the XDP program is not loaded, and no rail can ever use the `xdp` backend.
    pub(crate) fn new(now: Instant, config: &Config, load_xdp: bool) -> io::Result<Self> {
        if load_xdp {
            senic_host::lift_memlock_limit();
        }
        // A reload may add rails when no more bypass rings can be made.
        let shards = config.rails.iter().map(|rail| rail.workers).sum::<usize>();
        let program = match load_xdp {
            true => Program::load(MAX_RAILS + shards - config.rails.len()),
            false => Err(io::ErrorKind::Unsupported.into()),
        };
        if let Ok(Program { multi_buffer_error: Some(error), .. }) = &program {
            info!(
                "this kernel loads no multi-buffer XDP program, which jumbo frames need: {error}"
            );
        }
        let (peers, rules, drop_counters, socket_filters) = Default::default();
        let mut filter = Self {
            program,
            peers,
            rules,
            file: config.filter_file.clone(),
            has_unsaved_rules: false,
            drop_counters,
            socket_filters,
        };
        filter.add_live(now, &store::load(&filter.file)?)?;
        filter.configure(config).map(|()| filter)
    }

    fn add_live(&mut self, now: Instant, rules: &[TimedRule]) -> io::Result<()> {
        rules.iter().try_for_each(|&(Rule { action, selector }, time_left)| {
            self.rules.set_live(selector, Some((action, expiry(now, time_left))));
            self.enforce()
        })
    }

    /// The live rules, each with the time until it expires.
    pub(crate) fn live_rules(&self, now: Instant) -> impl Iterator<Item = TimedRule> {
        let live = self.rules.iter().filter(|(_, entry)| entry.live.is_some());
        live.map(move |(rule, entry)| (rule, entry.time_left(now)))
    }

    /// Takes an earlier daemon's live rules, whose latest changes may not have reached its `file`. If this
    /// daemon has another file, the rules of that stay too.
    pub(crate) fn inherit(
        &mut self,
        now: Instant,
        rules: &[TimedRule],
        file: &Path,
    ) -> io::Result<()> {
        let saved = Vec::from_iter(self.live_rules(now).map(|(rule, _)| rule));
        for rule in saved.iter().filter(|_| file == self.file) {
            self.rules.set_live(rule.selector, None);
        }
        self.enforce()?;
        self.add_live(now, rules)?;
        self.has_unsaved_rules = !self.live_rules(now).map(|(rule, _)| rule).eq(saved);
        Ok(())
    }

    /// Goes on from an earlier daemon's count of packets for each rule, and saves its live rules.
    pub(crate) fn take_over(&mut self, now: Instant, counts: &[(Rule, u64)]) -> io::Result<()> {
        for &(rule, packets) in counts {
            let entry =
                self.rules.get(rule.selector).filter(|entry| entry.action() == Some(rule.action));
            entry.inspect(|entry| _ = entry.counter.fetch_add(packets, Relaxed));
        }
        if self.has_unsaved_rules { store::save(&self.file, self.live_rules(now)) } else { Ok(()) }
    }

    /// Returns the XDP program, or a copy of the error that kept it from loading.
    pub(crate) fn program(&mut self) -> io::Result<&mut Program> {
        self.program.as_mut().map_err(|error| {
            error
                .raw_os_error()
                .map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
        })
    }

    /// Whether this kernel lets only a thread with `CAP_BPF` change the program's maps.
    pub(crate) fn needs_bpf_capability(&self) -> bool {
        let Ok(program) = &self.program else { return false };
        let is_refused =
            || keep_capabilities(Capabilities::empty()).is_err() || !program.is_accessible();
        std::thread::scope(|scope| scope.spawn(is_refused).join().unwrap_or(true))
    }

    /// Applies the configuration's rules and peer addresses. Fails only when the kernel is out of
    /// memory.
    pub(crate) fn configure(&mut self, config: &Config) -> io::Result<()> {
        self.rules.configure(&config.rules);
        let enforced = self.enforce();
        let peers = config.peers.iter().flat_map(|peer| &peer.addresses).copied().collect();
        let before = std::mem::replace(&mut self.peers, peers);
        if before != self.peers {
            self.socket_filters.clear();
        }
        let Ok(program) = &mut self.program else { return enforced };
        let [old, new] = [&before, &self.peers]
            .map(|peers| peers.iter().map(SocketAddr::ip).collect::<HashSet<_>>());
        old.difference(&new).for_each(|&ip| program.remove_peer(ip));
        new.difference(&old).try_for_each(|&ip| program.add_peer(ip)).and(enforced)
    }

    /// Tells the XDP program that a key index has come into use or gone out of use. The program
    /// drops packets with an unknown index.
    pub(crate) fn on_key_change(&mut self, change: KeyChange) {
        let Ok(Program { keys, .. }) = &mut self.program else { return };
        let added = match change {
            KeyChange::PathKeyed(index) => keys.add_path(index),
            KeyChange::SessionBegun(index) => keys.add_session(index),
            KeyChange::PathDropped(index) => return keys.remove_path(index),
            KeyChange::SessionEnded(index) => return keys.remove_session(index),
        };
        added.unwrap_or_else(|error| {
            error!("XDP cannot learn a key, and will drop its packets: {error}")
        });
    }

    /// Sets a live rule with `action` for each selector, or removes those live rules if `action` is
    /// `None`, and saves the result. The rules expire after `lifetime`, or never for `None`.
    /// `selectors` must have no duplicates.
    pub(crate) fn set_live(
        &mut self,
        now: Instant,
        selectors: &[Selector],
        action: Option<Action>,
        lifetime: Option<Duration>,
    ) -> io::Result<()> {
        let mut not_live = selectors
            .iter()
            .filter(|&&selector| self.rules.get(selector).is_none_or(|entry| entry.live.is_none()));
        if action.is_some() && self.rules.live_count() + not_live.clone().count() > MAX_RULES {
            return Err(io::Error::other(format!("a node is limited to {MAX_RULES} live rules")));
        }
        // A removal fails only if none of the rules exists, since some of a list may have expired.
        if action.is_none()
            && not_live.clone().count() == selectors.len()
            && let Some(&missing) = not_live.next()
        {
            return Err(io::Error::other(match self.rules.get(missing) {
                Some(_) => format!(
                    "the rule for {missing} is the configuration's; remove it there, and reload"
                ),
                None => {
                    format!("there is no rule for {missing}; `senicctl filter list` shows them")
                }
            }));
        }
        let live = action.map(|action| (action, expiry(now, lifetime)));
        selectors.iter().for_each(|&selector| self.rules.set_live(selector, live));
        self.enforce()?;
        store::save(&self.file, self.live_rules(now)).map_err(|error| {
            crate::with_context("the change is in force, but will not outlast a restart", error)
        })
    }

    /// When to call [`expire`](Self::expire) next.
    pub(crate) fn deadline(&self) -> Instant {
        self.rules.deadline() + EXPIRY_SLACK
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        self.rules.expire(now);
        self.enforce().unwrap_or_else(|error| error!("XDP cannot drop an expired rule: {error}"));
    }

    /// Writes the pending rule changes to the XDP program, and discards the cached socket filters.
    fn enforce(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for Change { selector, before, after } in self.rules.take_changes() {
            self.socket_filters.clear();
            let Ok(Program { rules, .. }) = &mut self.program else { break };
            outcome = outcome.and(match (before, after) {
                (None, Some(action)) => rules.add(Rule { action, selector }),
                (Some(_), Some(action)) => rules.replace(Rule { action, selector }),
                (_, None) => rules.remove(selector),
            });
        }
        outcome.map_err(|error| crate::with_context("XDP did not take every rule", error))
    }

    /// Returns the current filter for sockets with this protocol and port. Calls return the same
    /// `Arc` until the rules or the peers change.
    pub(crate) fn socket_filter(&mut self, socket: (Protocol, u16)) -> Arc<SocketFilter> {
        let make = || {
            let rules = self.rules.iter().map(|(rule, entry)| (rule, &entry.counter));
            SocketFilter::new(socket, self.peers.iter().copied(), rules, self.drop_counters.clone())
                .into()
        };
        self.socket_filters.entry(socket).or_insert_with(make).clone()
    }

    /// How many packets the XDP program and the socket filters have dropped for this reason.
    pub(crate) fn drops(&self, reason: DropReason) -> u64 {
        let at_sockets = match reason {
            DropReason::Filtered => self.drop_counters.filtered.load(Relaxed),
            DropReason::UnknownSource => self.drop_counters.unknown_sources.load(Relaxed),
            _ => 0,
        };
        at_sockets + self.program.as_ref().map_or(0, |program| program.drops(reason))
    }

    /// Some of the unknown sources whose packets have been dropped since the last call.
    pub(crate) fn take_strangers(&mut self) -> Vec<IpAddr> {
        let at_sockets =
            self.drop_counters.stranger.lock().ok().and_then(|mut latest| latest.take());
        self.program.iter_mut().flat_map(Program::take_strangers).chain(at_sockets).collect()
    }

    pub(crate) fn rule_count(&self) -> usize {
        self.rules.len()
    }

    pub(crate) fn list(&self, now: Instant) -> RuleList {
        let listed = |(rule, entry): (Rule, &Entry)| ListedRule {
            rule,
            live: entry.live.is_some(),
            expires_in_s: entry
                .time_left(now)
                .map(|time_left| time_left.as_secs_f64().ceil() as u64),
            packets: entry.counter.load(Relaxed)
                + self.program.as_ref().map_or(0, |program| program.rules.packets(rule.selector)),
        };
        RuleList { version: 1, rules: self.rules.iter().map(listed).collect() }
    }
}

/// When a rule with this lifetime expires: `NEVER` for `None`.
fn expiry(now: Instant, lifetime: Option<Duration>) -> Instant {
    lifetime.map_or(Instant::NEVER, |lifetime| now + lifetime)
}
