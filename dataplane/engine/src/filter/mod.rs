//! What stands between the network and the workers: the XDP program, and for kernel sockets a
//! guard. Both know the peers' addresses and the rules.

mod rulebook;
pub(crate) mod store;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use senic_config::Config;
use senic_ebpf::Program;
use senic_host::{Capabilities, keep_capabilities};
use senic_ipc::admin::{ListedRule, RuleList};
use senic_nic::{DropCounters, SocketFilter};
use senic_transport::{Instant, KeyChange};
use senic_wire::limits::MAX_RULES;
use senic_wire::{Action, DropReason, Protocol, Rule, Selector};
use tracing::{error, info};

use self::rulebook::{Change, Entry, Rulebook};

/// Rules that end this close together are removed together, since each time costs new guards.
const EXPIRY_GRAIN: Duration = Duration::from_millis(100);

pub(crate) struct Filter {
    program: io::Result<Program>,
    peers: HashSet<SocketAddr>,
    rules: Rulebook,
    file: PathBuf,
    drop_counters: DropCounters,
    /// Those that are up to date, by protocol and port.
    guards: HashMap<(Protocol, u16), Arc<SocketFilter>>,
}

impl Filter {
    /// Without `xdp`, no rail can ever have that backend.
    pub(crate) fn new(now: Instant, config: &Config, xdp: bool) -> io::Result<Self> {
        if xdp {
            senic_host::lift_memlock_limit();
        }
        let program = if xdp { Program::load() } else { Err(io::ErrorKind::Unsupported.into()) };
        if let Ok(Program { multi_buffer_error: Some(error), .. }) = &program {
            info!(
                "this kernel loads no multi-buffer XDP program, which jumbo frames need: {error}"
            );
        }
        let (peers, rules, drop_counters, guards) = Default::default();
        let mut filter =
            Self { program, peers, rules, file: config.filter_file.clone(), drop_counters, guards };
        for (Rule { action, selector }, left) in store::load(&filter.file)? {
            filter.rules.set_live(selector, Some((action, end(now, left))));
            filter.enforce()?;
        }
        filter.configure(config).map(|()| filter)
    }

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

    /// Fails only when the kernel is out of memory.
    pub(crate) fn configure(&mut self, config: &Config) -> io::Result<()> {
        self.rules.configure(&config.rules);
        let enforced = self.enforce();
        let peers = config.peers.iter().flat_map(|peer| &peer.addresses).copied().collect();
        let before = std::mem::replace(&mut self.peers, peers);
        if before != self.peers {
            self.guards.clear();
        }
        let Ok(program) = &mut self.program else { return enforced };
        let [old, new] = [&before, &self.peers]
            .map(|peers| peers.iter().map(SocketAddr::ip).collect::<HashSet<_>>());
        old.difference(&new).for_each(|&ip| program.remove_peer(ip));
        new.difference(&old).try_for_each(|&ip| program.add_peer(ip)).and(enforced)
    }

    pub(crate) fn on_key(&mut self, change: KeyChange) {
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

    /// Makes live rules that last this long, or with no action removes them. A selector must not
    /// be there twice.
    pub(crate) fn set_live(
        &mut self,
        now: Instant,
        selectors: &[Selector],
        action: Option<Action>,
        lasts: Option<Duration>,
    ) -> io::Result<()> {
        let mut new = selectors
            .iter()
            .filter(|&&one| self.rules.get(one).is_none_or(|entry| entry.live.is_none()));
        if action.is_some() && self.rules.live_count() + new.clone().count() > MAX_RULES {
            return Err(io::Error::other(format!("a node is limited to {MAX_RULES} live rules")));
        }
        // Of a list, some may have expired.
        if action.is_none()
            && new.clone().count() == selectors.len()
            && let Some(&missing) = new.next()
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
        let live = action.map(|action| (action, end(now, lasts)));
        selectors.iter().for_each(|&selector| self.rules.set_live(selector, live));
        self.enforce()?;
        let all = self.rules.iter().filter(|(_, entry)| entry.live.is_some());
        store::save(&self.file, all.map(|(rule, entry)| (rule, entry.time_left(now)))).map_err(
            |error| crate::about("the change is in force, but will not outlast a restart", error),
        )
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.rules.deadline() + EXPIRY_GRAIN
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        self.rules.expire(now);
        self.enforce().unwrap_or_else(|error| error!("XDP cannot drop an expired rule: {error}"));
    }

    fn enforce(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for Change { selector, before, after } in self.rules.take_changes() {
            self.guards.clear();
            let Ok(Program { rules, .. }) = &mut self.program else { break };
            outcome = outcome.and(match (before, after) {
                (None, Some(action)) => rules.add(Rule { action, selector }),
                (Some(_), Some(action)) => rules.replace(Rule { action, selector }),
                (_, None) => rules.remove(selector),
            });
        }
        outcome.map_err(|error| crate::about("XDP did not take every rule", error))
    }

    pub(crate) fn guard(&mut self, socket: (Protocol, u16)) -> Arc<SocketFilter> {
        let make = || {
            let rules = self.rules.iter().map(|(rule, entry)| (rule, &entry.counter));
            SocketFilter::new(socket, self.peers.iter().copied(), rules, self.drop_counters.clone())
                .into()
        };
        self.guards.entry(socket).or_insert_with(make).clone()
    }

    pub(crate) fn drops(&self, reason: DropReason) -> u64 {
        let at_sockets = match reason {
            DropReason::Filtered => self.drop_counters.filtered.load(Relaxed),
            DropReason::UnknownSource => self.drop_counters.strangers.load(Relaxed),
            _ => 0,
        };
        at_sockets + self.program.as_ref().map_or(0, |program| program.drops(reason))
    }

    pub(crate) fn rule_count(&self) -> usize {
        self.rules.len()
    }

    pub(crate) fn list(&self, now: Instant) -> RuleList {
        let listed = |(rule, entry): (Rule, &Entry)| ListedRule {
            rule,
            live: entry.live.is_some(),
            expires_in_s: entry.time_left(now).map(|left| left.as_secs_f64().ceil() as u64),
            packets: entry.counter.load(Relaxed)
                + self.program.as_ref().map_or(0, |program| program.rules.packets(rule.selector)),
        };
        RuleList { version: 1, rules: self.rules.iter().map(listed).collect() }
    }
}

fn end(now: Instant, lasts: Option<Duration>) -> Instant {
    lasts.map_or(Instant::NEVER, |lasts| now + lasts)
}
