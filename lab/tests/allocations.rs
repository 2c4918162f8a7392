//! A worker allocates nothing in steady state. This test has a process to itself, for its
//! allocator.

#![cfg(test)]
#![expect(unsafe_code, reason = "a counting allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Read;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use senic_config::Config;
use senic_engine::Threads;
use senic_ipc::control::Acceptor;
use senic_lab::{Lab, Pattern, Setup};

static BY_WORKERS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: it passes every call on to the system's allocator. Reallocation goes through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut name = [0_u8; 16];
        // SAFETY: the kernel writes 16 bytes at most.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        BY_WORKERS.fetch_add(name.starts_with(b"senic-worker").into(), Relaxed);
        // SAFETY: the caller's promises hold for it too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: it came from there.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn workers_allocate_nothing_in_steady_state() {
    if senic_lab::skipped() {
        return;
    }
    let lab = Lab::wired(senic_lab::Layout { switched: true, ..Default::default() }).unwrap();
    lab.switch().unwrap().set_loss(0, 0.001).unwrap();
    let core = senic_host::allowed_cores().unwrap()[0];
    let _engines = [(0, "xdp"), (1, "udp")].map(|(node, backend)| {
        let text = lab.config(node, &Setup::new(backend, format!("cores = [{core}, {core}]")));
        let config = Config::load(&lab.save_config(node, &text).unwrap()).unwrap();
        let engine =
            lab.nodes[node].namespace().unwrap().run(|| Ok(Threads::start(&config)?)).unwrap();
        let (acceptor, admit) =
            (Acceptor::bind(&lab.nodes[node].socket).unwrap(), engine.client_sink());
        std::thread::spawn(move || admit(acceptor.accept().unwrap()));
        engine
    });
    let listener = lab.nodes[1].client().listen(1).unwrap();
    let near = lab.nodes[0].client().connect("b", 1).unwrap();
    let ((mut near_in, mut near_out), (mut far_in, mut far_out)) =
        (near.split(), listener.accept().unwrap().split());

    // Bulk in both directions at once, and then small messages with sleeps in between.
    let mut exercise = || {
        const BULK: u64 = 64 << 20;
        std::thread::scope(|scope| {
            for (writer, reader) in [(&mut near_out, &mut far_in), (&mut far_out, &mut near_in)] {
                scope.spawn(|| Pattern::write(writer, BULK).unwrap());
                scope.spawn(|| assert_eq!(Pattern::read(reader.take(BULK), |_| {}).unwrap(), BULK));
            }
        });
        for _ in 0..100 {
            near_out.send(b"ping").unwrap();
            assert!(far_in.recv(&mut Vec::new()).unwrap());
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        BY_WORKERS.load(Relaxed)
    };
    let while_warming_up = exercise();
    assert!(while_warming_up > 0, "the allocator does not see the workers");
    assert_eq!(exercise() - while_warming_up, 0);
}
