//! A worker allocates nothing in steady state. These tests have a program to themselves, because
//! they replace the global allocator.

#![cfg(test)]
#![expect(unsafe_code, reason = "a counting allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use senic_config::Config;
use senic_engine::Threads;
use senic_ipc::control::Acceptor;
use senic_lab::{Lab, Pattern, Setup};

/// How many allocations the threads named `senic-worker…` have made.
static WORKER_ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The system's allocator, which also counts in [`WORKER_ALLOCATIONS`].
struct CountingAllocator;

// SAFETY: every call is passed on to the system's allocator. Reallocation goes through `alloc`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut thread_name = [0_u8; 16];
        // SAFETY: the kernel writes 16 bytes at most.
        unsafe { libc::prctl(libc::PR_GET_NAME, thread_name.as_mut_ptr()) };
        WORKER_ALLOCATIONS.fetch_add(thread_name.starts_with(b"senic-worker").into(), Relaxed);
        // SAFETY: the system's allocator asks for what our caller has promised.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from the system's allocator.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `test` while two engines run in this process, each with two workers: one engine on `xdp`
/// and one on `udp`. One of the two rails loses a few packets. Each engine serves one client.
fn with_engines(tunnel: bool, test: impl FnOnce(&Lab)) {
    /// The tests share the counter, so only one may run at a time.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if senic_lab::skipped() {
        return;
    }
    let _guard = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    WORKER_ALLOCATIONS.store(0, Relaxed);
    let lab = Lab::wired(senic_lab::Layout { switched: true, ..Default::default() }).unwrap();
    lab.switch().unwrap().set_loss(0, 0.001).unwrap();
    let core = senic_host::allowed_cores().unwrap()[0];
    let _engines = [(0, "xdp"), (1, "udp")].map(|(node, backend)| {
        let setup = Setup { tunnel, ..Setup::new(backend, format!("cores = [{core}, {core}]")) };
        let path = lab.save_config(node, &lab.config(node, &setup)).unwrap();
        let config = Config::load(&path).unwrap();
        let engine = lab.nodes[node]
            .namespace()
            .unwrap()
            .run(|| Ok(Threads::start(&config, None, None)?))
            .unwrap();
        let (acceptor, serve) =
            (Acceptor::bind(&lab.nodes[node].socket).unwrap(), engine.client_sink());
        std::thread::spawn(move || serve(acceptor.accept().unwrap()));
        engine
    });
    test(&lab);
}

/// Sends the same traffic twice over the two directions of a connection, and fails if a worker
/// allocates the second time. The traffic is bulk in both directions at once, and then small
/// messages with pauses in which the workers fall asleep.
fn assert_no_allocation_after_warm_up(mut directions: [(impl Write + Send, impl Read + Send); 2]) {
    const BULK_BYTES: u64 = 64 << 20;
    let mut send_traffic = || {
        std::thread::scope(|scope| {
            for (writer, reader) in &mut directions {
                scope.spawn(|| Pattern::write(writer, BULK_BYTES).unwrap());
                scope.spawn(|| {
                    assert_eq!(Pattern::read(reader.take(BULK_BYTES), |_| {}).unwrap(), BULK_BYTES)
                });
            }
        });
        let (writer, reader) = &mut directions[0];
        for _ in 0..100 {
            writer.write_all(b"ping").unwrap();
            reader.read_exact(&mut [0; 4]).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        WORKER_ALLOCATIONS.load(Relaxed)
    };
    let while_warming_up = send_traffic();
    assert!(while_warming_up > 0, "the allocator does not see the workers");
    assert_eq!(send_traffic() - while_warming_up, 0);
}

#[test]
fn workers_allocate_nothing_in_steady_state_on_a_channel() {
    with_engines(false, |lab| {
        let listener = lab.nodes[1].client().listen(1).unwrap();
        let (near_reader, near_writer) = lab.nodes[0].client().connect("b", 1).unwrap().split();
        let (far_reader, far_writer) = listener.accept().unwrap().split();
        assert_no_allocation_after_warm_up([(near_writer, far_reader), (far_writer, near_reader)]);
    });
}

/// A worker does allocate when a new flow makes it open a tunnel channel, so the warm-up and the
/// measurement use the same TCP connection.
#[test]
fn workers_allocate_nothing_in_steady_state_while_tcp_flows_through_the_tunnel() {
    with_engines(true, |lab| {
        let [near_namespace, far_namespace] =
            [0, 1].map(|node| lab.nodes[node].namespace().unwrap());
        let address = (lab.nodes[1].tunnel[0], 9000);
        let listener = far_namespace.run(|| Ok(TcpListener::bind(address)?)).unwrap();
        let near = near_namespace.run(|| Ok(TcpStream::connect(address)?)).unwrap();
        let (far, _) = listener.accept().unwrap();
        assert_no_allocation_after_warm_up([(&near, &far), (&far, &near)]);
    });
}
