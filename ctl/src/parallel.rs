//! Waits for many nodes at once.

/// Calls `work` for each item, on up to `threads` threads. The results are in the order of the items.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(threads).max(1));
        let running = shares.map(|share| scope.spawn(|| Vec::from_iter(share.iter().map(&work))));
        Vec::from_iter(running).into_iter().flat_map(|thread| thread.join()).flatten().collect()
    })
}
