//! Tests of two nodes, from their key files through the handshake to packets on a path.

use rand::SeedableRng;
use rand::rngs::StdRng;
use senic_wire::*;

use crate::*;

fn identity(seed: u64) -> Identity {
    Identity::generate(&mut StdRng::seed_from_u64(seed))
}

fn name(node: u64) -> Name {
    format!("n{node}").parse().unwrap()
}

/// The authenticator that node `own` has for node `peer`. `keys` are the nodes whose public keys it
/// accepts, and `secrets` are the seeds of its cluster secrets.
fn authenticator_with(own: u64, peer: u64, keys: &[u64], secrets: &[u64]) -> PeerAuthenticator {
    let secret = |&seed: &u64| Secret::generate(&mut StdRng::seed_from_u64(seed));
    let credentials = Credentials {
        identity: identity(own).into(),
        secrets: secrets.iter().map(secret).collect(),
    };
    let keys: Vec<_> = keys.iter().map(|&seed| identity(seed).public_key()).collect();
    PeerAuthenticator::new(&credentials, [own, peer].map(name), &keys).unwrap()
}

fn authenticator(own: u64, peer: u64) -> PeerAuthenticator {
    authenticator_with(own, peer, &[peer], &[])
}

fn hello(from: &str, to: &str) -> Hello {
    let boot = BootId([from.as_bytes()[0]; 16]);
    Hello::new(boot, from.parse().unwrap(), to.parse().unwrap(), &Cipher::ALL)
}

/// Runs a handshake from node 1 to node 2, each with its authenticator and its hello.
fn handshake_with(
    [auth_a, auth_b]: [PeerAuthenticator; 2],
    [hello_a, hello_b]: [Hello; 2],
) -> Result<(Completed, Completed), DropReason> {
    let (rng, attempt) = (&mut StdRng::seed_from_u64(0), Attempt { series: 9, count: 1 });
    let (mut a, initiations) =
        Initiator::start(&identity(1), &auth_a, None, hello_a, attempt, rng)?;
    let initiation = initiations
        .iter()
        .find(|initiation| auth_b.check(initiation).is_ok())
        .unwrap_or(&initiations[0]);
    let (mut b, response) = Responder::start(&identity(2), &auth_b, hello_b, initiation, rng)?;
    let (at_a, completion) = a.complete(&auth_a, &response)?;
    let at_b = b.complete(&auth_b, &completion)?;
    assert!(a.complete(&auth_a, &response).is_err(), "a second session with the same keys");
    assert!(b.complete(&auth_b, &completion).is_err(), "a second session with the same keys");
    Ok((at_a, at_b))
}

/// Both ends of one path: the initiator's keyring `a` and the responder's keyring `b`.
struct Path {
    sessions: (Session, Session),
    a: Keyring,
    b: Keyring,
}

impl Path {
    fn new(limit: u64) -> Self {
        let hellos = [hello("a", "b"), hello("b", "a")];
        let (a, b) = handshake_with([authenticator(1, 2), authenticator(2, 1)], hellos).unwrap();
        let keyring = || Keyring::new(Kind::Data, PacketNumber(0), limit);
        let mut path = Self { sessions: (a.session, b.session), a: keyring(), b: keyring() };
        path.rekey(1);
        path
    }

    fn rekey(&mut self, index: u32) {
        let (a, b) = &mut self.sessions;
        let (pending_a, pending_b, index) = (a.pending_key(), b.pending_key(), KeyIndex(index));
        let (serial_a, serial_b) = (pending_a.serial(), pending_b.serial());
        self.b.offer(b.pair(Default::default(), pending_b, index, serial_a, index));
        self.a.adopt(a.pair(Default::default(), pending_a, index, serial_b, index));
    }
}

fn seal_as(protection: Protection, keyring: &mut Keyring) -> Option<Vec<u8>> {
    let mut packet = [&[0; HEADER_LEN][..], b"the body", &[0; TAG_LEN]].concat();
    keyring.seal(protection, &mut packet).map(|_| packet)
}

fn seal(keyring: &mut Keyring) -> Option<Vec<u8>> {
    seal_as(Protection::Encrypt, keyring)
}

fn open(keyring: &mut Keyring, packet: &[u8]) -> Result<(), DropReason> {
    let mut copy = packet.to_vec();
    assert_eq!(keyring.open(Header::parse(packet)?, &mut copy)?.body, b"the body");
    Ok(())
}

#[test]
fn a_handshake_with_the_longest_names_gives_a_working_session() {
    let (name_a, name_b) = ("a".repeat(63), "b".repeat(63));
    let hellos = [hello(&name_a, &name_b), hello(&name_b, &name_a)];
    let (mut a, mut b) =
        handshake_with([authenticator(1, 2), authenticator(2, 1)], hellos).unwrap();
    assert_eq!((a.peer_boot, b.peer_boot), (BootId([b'b'; 16]), BootId([b'a'; 16])));
    let packet = a.session.seal(Message::Confirm).unwrap();
    assert_eq!(b.session.open(&mut packet.clone()), Ok(Message::Confirm));
    assert_eq!(b.session.open(&mut packet.clone()), Err(DropReason::Replay));
}

#[test]
fn a_failed_handshake_says_which_side_is_misconfigured() {
    let fails = |authenticators, to| {
        handshake_with(authenticators, [hello("a", "b"), hello("b", to)]).err()
    };
    assert_eq!(
        fails([authenticator(1, 3), authenticator(2, 1)], "a"),
        Some(DropReason::WrongRecipient)
    );
    assert_eq!(fails([authenticator(1, 2), authenticator(2, 3)], "a"), Some(DropReason::WrongKey));
    assert_eq!(fails([authenticator(1, 2), authenticator(2, 1)], "c"), Some(DropReason::WrongName));
}

#[test]
fn valid_macs_are_not_enough_without_the_private_key() {
    let hellos = [hello("a", "b"), hello("b", "a")];
    let outcome = handshake_with([authenticator(3, 2), authenticator(2, 3)], hellos);
    assert_eq!(outcome.err(), Some(DropReason::WrongKey));
}

#[test]
fn keys_and_secrets_admit_alone_together_and_in_overlap() {
    use DropReason::{WrongKey, WrongRecipient, WrongSecret};
    // Each case has the keys that node 1 accepts for node 2, node 1's secrets, the keys that node 2
    // accepts for node 1, node 2's secrets, and the expected failure.
    let cases: [([&[u64]; 4], _); 11] = [
        ([&[], &[7], &[], &[7]], None),
        ([&[2], &[7], &[1], &[7]], None),
        ([&[2], &[7], &[], &[7]], None),
        ([&[], &[8, 7], &[], &[7]], None),
        ([&[], &[7], &[], &[8, 7]], None),
        ([&[3, 2], &[], &[4, 1], &[]], None),
        ([&[], &[7], &[], &[8]], Some(WrongSecret)),
        ([&[2], &[], &[1], &[7]], Some(WrongSecret)),
        ([&[2], &[7], &[1], &[]], Some(WrongRecipient)),
        ([&[3], &[7], &[1], &[7]], Some(WrongKey)),
        ([&[2], &[7], &[3], &[7]], Some(WrongKey)),
    ];
    for (case @ [keys_a, secrets_a, keys_b, secrets_b], failure) in cases {
        let authenticators = [
            authenticator_with(1, 2, keys_a, secrets_a),
            authenticator_with(2, 1, keys_b, secrets_b),
        ];
        assert_eq!(
            handshake_with(authenticators, [hello("a", "b"), hello("b", "a")]).err(),
            failure,
            "{case:?}"
        );
    }
}

#[test]
fn a_credential_is_rejected_once_its_key_or_secret_is_gone() {
    let authenticators =
        [authenticator_with(1, 2, &[2], &[7]), authenticator_with(2, 1, &[], &[7])];
    let credential =
        handshake_with(authenticators, [hello("a", "b"), hello("b", "a")]).unwrap().0.credential;
    let admits = |keys, secrets| authenticator_with(1, 2, keys, secrets).admits(credential);
    assert!(admits(&[], &[7]) && admits(&[3, 2], &[8, 7]));
    assert!(!admits(&[3], &[7]) && !admits(&[2], &[8]) && !admits(&[], &[]));
}

#[test]
fn both_sides_agree_on_the_cipher() {
    let hellos = [hello("a", "b"), Hello { ciphers: Cipher::Aes128 as u16, ..hello("b", "a") }];
    let (mut a, mut b) =
        handshake_with([authenticator(1, 2), authenticator(2, 1)], hellos).unwrap();
    assert_eq!([a.session.cipher(), b.session.cipher()], [Cipher::Aes128; 2]);
    assert_eq!(
        b.session.open(&mut a.session.seal(Message::Confirm).unwrap()),
        Ok(Message::Confirm)
    );
}

#[test]
fn a_public_key_of_low_order_is_refused() {
    let credentials = Credentials { identity: identity(1).into(), secrets: Vec::new() };
    assert_eq!(
        PeerAuthenticator::new(&credentials, [1, 2].map(name), &[PublicKey([0; 32])]).err(),
        Some(WeakKey)
    );
}

#[test]
fn every_changed_bit_is_noticed_and_disturbs_nothing() {
    for protection in [Protection::Encrypt, Protection::Authenticate] {
        let mut path = Path::new(USAGE_LIMIT);
        let packet = seal_as(protection, &mut path.a).unwrap();
        let is_readable = packet[HEADER_LEN..].starts_with(b"the body");
        assert_eq!(is_readable, protection == Protection::Authenticate);
        for bit in 0..packet.len() * 8 {
            let mut changed = packet.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(open(&mut path.b, &changed).is_err(), "bit {bit}");
            assert!(open(&mut path.b, &packet[..bit / 8]).is_err(), "cut at {}", bit / 8);
        }
        assert_eq!(open(&mut path.a, &packet), Err(DropReason::BadTag), "reflected");
        assert_eq!(open(&mut path.b, &packet), Ok(()));
        assert_eq!(open(&mut path.b, &packet), Err(DropReason::Replay));
    }
}

#[test]
fn an_offered_key_is_used_only_once_the_peer_has_used_it() {
    let mut path = Path::new(USAGE_LIMIT);
    assert!(seal(&mut path.b).is_none());
    open(&mut path.b, &seal(&mut path.a).unwrap()).unwrap();
    let late = seal(&mut path.a).unwrap();

    path.rekey(2);
    let old = seal(&mut path.b).unwrap();
    open(&mut path.b, &seal(&mut path.a).unwrap()).unwrap();
    let new = seal(&mut path.b).unwrap();
    let [before, after] = [&old, &new].map(|packet| Header::parse(packet).unwrap());
    assert_eq!((before.index, after.index), (KeyIndex(1), KeyIndex(2)));
    assert!(after.number > before.number);

    assert_eq!(open(&mut path.a, &new).and(open(&mut path.a, &old)), Ok(()));
    path.b.forget_previous();
    assert_eq!(open(&mut path.b, &late), Err(DropReason::UnknownKey));
}

#[test]
fn a_key_asks_for_rekeying_early_and_stops_at_its_limit() {
    let mut path = Path::new(4000);
    let rekey_due: Vec<_> =
        std::iter::from_fn(|| seal(&mut path.a).map(|_| path.a.needs_rekey())).collect();
    assert_eq!(
        (rekey_due.len(), rekey_due.iter().position(|&rekey_due| rekey_due)),
        (100, Some(24))
    );
    path.rekey(2);
    assert!(!path.a.needs_rekey() && seal(&mut path.a).is_some());
}

#[test]
fn a_key_file_with_stray_white_space_reads_like_a_clean_one() {
    let (text, public) = (identity(1).to_text(), identity(1).public_key());
    let (start, end) = text.split_at(30);
    for variant in [
        text.to_string(),
        text.trim().to_owned(),
        format!("\u{feff}{}\r\n\r\n", text.trim()),
        format!("\n \t{start}\n  {end}\u{a0}"),
    ] {
        assert_eq!(Identity::from_text(&variant).unwrap().public_key(), public);
    }
    assert_eq!(Identity::from_text(&public.to_string()).err(), Some(KeyFileError::Public));
    assert_eq!(Identity::from_text(&text[..61]).err(), Some(KeyFileError::NotAKey));
    assert_eq!(Secret::from_text(&text).err(), Some(KeyFileError::NotASecret));
}

#[cfg(feature = "audit")]
#[test]
fn the_audit_notices_a_repeated_nonce() {
    audit::start();
    seal(&mut Path::new(USAGE_LIMIT).a);
    let once = audit::finish();
    assert_eq!(once.repeats, 0);

    // The same seed gives the same ephemeral keys, and so the same keys throughout.
    audit::start();
    seal(&mut Path::new(USAGE_LIMIT).a);
    seal(&mut Path::new(USAGE_LIMIT).a);
    assert_eq!(audit::finish().repeats, once.pairs());
}

#[test]
fn a_key_file_of_this_version_opens_and_a_later_one_names_both() {
    let text = "senic-private-key-v1:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=\n";
    assert_eq!(*Identity::from_text(text).unwrap().to_text(), text);
    let error = Identity::from_text(&text.replace("v1", "v2")).err().unwrap().to_string();
    assert!(error.contains("is version 2") && error.contains("reads version 1"), "{error}");
}
