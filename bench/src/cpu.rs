//! The CPU time that cores have spent, whoever spent it: programs, kernel threads or interrupts.

use anyhow::Result;

/// Returns the busy time since boot of these cores together, or of all cores for `None`. Time that
/// the hypervisor stole does not count.
pub(crate) fn busy_seconds(cores: Option<&[usize]>) -> Result<f64> {
    let names = cores.map_or(vec!["cpu".into()], |cores| {
        cores.iter().map(|core| format!("cpu{core}")).collect()
    });
    let mut ticks = 0;
    for line in std::fs::read_to_string("/proc/stat")?.lines() {
        if let [name, user, nice, system, _, _, irq, softirq, ..] =
            Vec::from_iter(line.split_whitespace())[..]
            && names.iter().any(|wanted| wanted == name)
        {
            for field in [user, nice, system, irq, softirq] {
                ticks += field.parse::<u64>()?;
            }
        }
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// Returns the CPU time that the calling thread has used.
pub(crate) fn thread_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}
