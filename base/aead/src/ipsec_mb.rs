//! AES-GCM from Intel's ipsec-mb, which is loaded at run time so that senic also runs without it.
//!
//! This module calls the functions for one instruction set by name. They have the same signatures in
//! all of the library's versions, whereas the layout of its `IMB_MGR` table changes.

#![expect(unsafe_code, reason = "calls a C library")]

use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU8;

use libloading::Library;
use senic_wire::{Cipher, TAG_LEN};
use subtle::ConstantTimeEq;
use zeroize::Zeroize;

use crate::{Nonce, Tag, copy_shared};

/// The library's major versions whose structures are known to fit [`KeyData`] and [`Context`].
const FILE_NAMES: [&str; 2] = ["libIPSec_MB.so.2", "libIPSec_MB.so.1"];

const BLOCK_LEN: usize = 16;

/// Room for a `struct gcm_key_data`, which has 1,280 bytes at most.
#[repr(C, align(64))]
struct KeyData([u64; 256]);

/// Room for a `struct gcm_context_data`, which has 88 bytes.
type Context = MaybeUninit<[u128; 8]>;

/// Encrypts or decrypts a whole message. The arguments after the context are the output, the input
/// and its length, the nonce, the AAD and its length, and the place for the tag and its length.
type OneShot = unsafe extern "C" fn(
    &KeyData,
    &mut Context,
    *mut u8,
    *const u8,
    u64,
    &Nonce,
    *const u8,
    u64,
    &mut Tag,
    u64,
);

/// The library's functions for one key size and instruction set.
struct Functions {
    expand_key: unsafe extern "C" fn(&[u8; 32], &mut KeyData),
    encrypt: OneShot,
    decrypt: OneShot,
    /// Begins a message, with its nonce, and the AAD and its length.
    begin: unsafe extern "C" fn(&KeyData, &mut Context, &Nonce, *const u8, u64),
    /// Encrypts a message's next part: the output, and the input and its length.
    encrypt_part: unsafe extern "C" fn(&KeyData, &mut Context, *mut u8, *const u8, u64),
    /// Ends a message, with the place for the tag and its length.
    finish: unsafe extern "C" fn(&KeyData, &mut Context, &mut Tag, u64),
}

/// The functions for the best instruction set that this CPU has.
pub(crate) struct Variant {
    aes_128: Functions,
    aes_256: Functions,
    /// Keeps the functions mapped.
    _library: Library,
}

/// The installed library, or `None` if there is none that this CPU can run.
pub(crate) static INSTALLED: LazyLock<Option<Variant>> = LazyLock::new(|| {
    let suffix = best_instruction_set()?;
    FILE_NAMES.iter().find_map(|name| {
        // SAFETY: the library's initialisers have no precondition.
        let library = unsafe { Library::new(name) }.ok()?;
        let [aes_128, aes_256] = [128, 256].map(|bits| Functions::find(&library, bits, suffix));
        Some(Variant { aes_128: aes_128?, aes_256: aes_256?, _library: library })
    })
});

/// The suffix of the names of the functions that suit this CPU best.
fn best_instruction_set() -> Option<&'static str> {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! has {
            ($($feature:tt)*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        if has!("aes" "pclmulqdq" "avx2" "bmi1" "bmi2" "movbe") {
            let has_wide = has!("vaes" "vpclmulqdq" "avx512f" "avx512bw" "avx512dq" "avx512vl");
            return Some(if has_wide { "vaes_avx512" } else { "avx_gen4" });
        }
    }
    None
}

impl Functions {
    fn find(library: &Library, bits: u32, suffix: &str) -> Option<Self> {
        macro_rules! function {
            ($name:literal) => {{
                let name = format!(concat!("aes_gcm_", $name, "_{}"), bits, suffix);
                // SAFETY: each field's type is the function's signature in `intel-ipsec-mb.h`, and the
                // pointer is kept together with the library.
                *unsafe { library.get(name.as_bytes()) }.ok()?
            }};
        }
        Some(Self {
            expand_key: function!("pre_{}"),
            encrypt: function!("enc_{}"),
            decrypt: function!("dec_{}"),
            begin: function!("init_{}"),
            encrypt_part: function!("enc_{}_update"),
            finish: function!("enc_{}_finalize"),
        })
    }
}

/// An expanded key, which is wiped when it is dropped.
pub(crate) struct Key {
    functions: &'static Functions,
    data: Box<KeyData>,
}

impl Key {
    pub(crate) fn new(variant: &'static Variant, cipher: Cipher, bytes: &[u8; 32]) -> Self {
        let functions = match cipher {
            Cipher::Aes128 => &variant.aes_128,
            Cipher::Aes256 => &variant.aes_256,
        };
        let mut data = Box::new(KeyData([0; _]));
        // SAFETY: the function reads 32 bytes at most, and the CPU has its instructions.
        unsafe { (functions.expand_key)(bytes, &mut data) };
        Self { functions, data }
    }

    /// See [`crate::Key::seal`].
    #[inline]
    pub(crate) fn seal(
        &self,
        nonce: &Nonce,
        aad: &[u8],
        body: &mut [u8],
        tail: &[AtomicU8],
    ) -> Option<Tag> {
        if tail.is_empty() {
            return Some(self.in_place(self.functions.encrypt, nonce, aad, body));
        }
        // A part that ends inside a block is slow, so the first part is filled up from the tail.
        let head_len = body.len().checked_sub(tail.len())?;
        let (first, second) =
            body.split_at_mut(head_len.next_multiple_of(BLOCK_LEN).min(body.len()));
        copy_shared(tail, &mut first[head_len..]);
        let rest = &tail[first.len() - head_len..];

        let Functions { begin, encrypt_part, finish, .. } = self.functions;
        let (data, context, mut tag) = (&*self.data, &mut Context::uninit(), Tag::default());
        let (in_place, first_len) = (first.as_mut_ptr(), first.len() as u64);
        // SAFETY: each pointer is valid for the length beside it, as `rest` is as long as `second`,
        // and `begin` initialises the context. Assembly may read bytes that others change. The
        // library computes the tag from the ciphertext that it has stored.
        unsafe {
            begin(data, context, nonce, aad.as_ptr(), aad.len() as u64);
            encrypt_part(data, context, in_place, in_place, first_len);
            encrypt_part(
                data,
                context,
                second.as_mut_ptr(),
                rest.as_ptr().cast(),
                rest.len() as u64,
            );
            finish(data, context, &mut tag, TAG_LEN as u64);
        }
        Some(tag)
    }

    /// Decrypts `body` in place, and returns whether `tag` is right.
    #[inline]
    pub(crate) fn open(&self, nonce: &Nonce, aad: &[u8], body: &mut [u8], tag: &Tag) -> bool {
        let computed = self.in_place(self.functions.decrypt, nonce, aad, body);
        u128::from_ne_bytes(computed).ct_eq(&u128::from_ne_bytes(*tag)).into()
    }

    /// Runs `function` on `body` in place, and returns the tag that it has computed.
    #[inline]
    fn in_place(&self, function: OneShot, nonce: &Nonce, aad: &[u8], body: &mut [u8]) -> Tag {
        let (context, mut tag) = (&mut Context::uninit(), Tag::default());
        let ((bytes, len), aad_len) = ((body.as_mut_ptr(), body.len() as u64), aad.len() as u64);
        // SAFETY: each pointer is valid for the length beside it, the output may be the input, and
        // the function initialises the context.
        unsafe {
            function(
                &self.data,
                context,
                bytes,
                bytes,
                len,
                nonce,
                aad.as_ptr(),
                aad_len,
                &mut tag,
                TAG_LEN as u64,
            );
        }
        tag
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.data.0.zeroize();
    }
}
