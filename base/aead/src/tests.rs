use std::sync::atomic::AtomicBool;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use senic_wire::limits::MAX_PACKET;

use super::*;

#[test]
fn every_installed_library_passes_the_check_at_the_start() {
    let mut names = Vec::from_iter(Library::available().iter().map(|library| library.name()));
    names.sort_unstable();
    // `make test` installs ipsec-mb where it exists.
    let expects_both = cfg!(target_arch = "x86_64") && std::env::var_os("CI").is_some();
    let has_both = expects_both || ipsec_mb::INSTALLED.is_some();
    assert_eq!(names, ["ipsec-mb", "ring"][usize::from(!has_both)..]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 512, ..Default::default() })]

    #[test]
    fn every_library_agrees_with_ring(
        key: [u8; 32],
        nonce: Nonce,
        aad in prop_oneof![vec(any::<u8>(), 0..40), vec(any::<u8>(), 0..2000)],
        body in prop_oneof![vec(any::<u8>(), 0..300), vec(any::<u8>(), 0..MAX_PACKET)],
        head_len in 0..400_usize,
    ) {
        for (library, cipher) in Library::available().iter().flat_map(|library| Cipher::ALL.map(|cipher| (library, cipher))) {
            let tail_len = body.len().saturating_sub(head_len);
            prop_assert!(library.agrees(cipher, &key, nonce, &aad, &body, tail_len), "{}", library.name());
        }
    }
}

#[test]
fn the_tag_matches_the_ciphertext_while_another_thread_changes_the_tail() {
    let (shared, is_done) = ([const { AtomicU8::new(0) }; 1500], AtomicBool::new(false));
    let reference = Key::new(Library::default(), Cipher::Aes256, &[1; 32]);
    let opens = |key: &Key, tail_len| {
        let (tail, mut sealed) = (&shared[shared.len() - tail_len..], vec![0; 19 + tail_len]);
        let tag = key.seal([2; 12], &[], &mut sealed, tail).unwrap();
        sealed.extend(tag);
        reference.open([2; 12], &[], &mut sealed)
    };
    let all_open = std::thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0..=u8::MAX).cycle().take_while(|_| !is_done.load(Relaxed)) {
                shared.iter().rev().step_by(13).for_each(|byte| byte.store(value, Relaxed));
            }
        });
        let all_open = Library::available().iter().all(|&library| {
            let key = Key::new(library, Cipher::Aes256, &[1; 32]);
            (0..20 * shared.len()).all(|round| opens(&key, round % shared.len()))
        });
        is_done.store(true, Relaxed);
        all_open
    });
    assert!(all_open);
}
