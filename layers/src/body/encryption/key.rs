use std::{error::Error, fmt, sync::Arc};

use aes_gcm::{
    AeadInOut, Aes128Gcm, Aes256Gcm, AesGcm, KeyInit,
    aead::{self, consts::U12},
    aes::Aes192,
};
use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use zeroize::Zeroizing;

use crate::format::hash_of;

pub(super) type Nonce = aes_gcm::Nonce<U12>;
pub(super) type Tag = aes_gcm::Tag;

const ANY_PADDING: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, ANY_PADDING);
const BASE64_URL: GeneralPurpose = GeneralPurpose::new(&alphabet::URL_SAFE, ANY_PADDING);

/// An AES key of 16, 24 or 32 bytes, with the id that each body names it by. The id is not secret.
///
/// `openssl rand -base64 32` makes a key. Its `Debug` shows only the id, and its memory is cleared
/// when the last clone is dropped.
#[derive(Clone)]
pub struct Key {
    id: String,
    cipher: Arc<Cipher>,
    /// It follows from the key, so that nobody else can test a guess against a hash of plaintext.
    salt: u128,
}

#[allow(clippy::large_enum_variant, reason = "it is only ever behind an `Arc`")]
enum Cipher {
    Aes128(Aes128Gcm),
    Aes192(AesGcm<Aes192, U12>),
    Aes256(Aes256Gcm),
}

impl Key {
    /// A key of exactly these bytes.
    ///
    /// # Errors
    /// If they are not 16, 24 or 32, or the id does not have 1 to 255 bytes.
    pub fn from_bytes(id: impl Into<String>, bytes: impl AsRef<[u8]>) -> Result<Self, KeyError> {
        let bytes = bytes.as_ref();
        Self::new(id.into(), bytes, "; for hex or base64, use `Key::parse`")
    }

    /// A key from hex or base64 of either alphabet, as a variable or a file holds it. White space,
    /// quotes, a byte-order mark and a leading `0x`, `hex:` or `base64:` are skipped.
    ///
    /// Text that is valid in both is read as hex. If other services use the characters themselves as
    /// the key, use [`from_bytes`](Self::from_bytes).
    ///
    /// # Errors
    /// If it is neither, or as for `from_bytes`.
    pub fn parse(id: impl Into<String>, text: impl AsRef<str>) -> Result<Self, KeyError> {
        let text = Zeroizing::new(unwrapped(text.as_ref()).replace(char::is_whitespace, ""));
        let from_hex = |text: &str| hex::decode(text.strip_prefix("0x").unwrap_or(text)).ok();
        let from_base64 =
            |text: &str| BASE64.decode(text).or_else(|_| BASE64_URL.decode(text)).ok();
        let bytes = match text.split_once(':') {
            Some(("hex", text)) => from_hex(text),
            Some(("base64", text)) => from_base64(text),
            _ => from_hex(&text).or_else(|| from_base64(&text)),
        };
        let bytes = bytes.ok_or_else(|| KeyError::new("the key is neither hex nor base64"))?;
        Self::new(id.into(), &Zeroizing::new(bytes), " once it is decoded")
    }

    /// No error names the id, which is the key itself if the two were swapped.
    fn new(id: String, bytes: &[u8], about_the_size: &str) -> Result<Self, KeyError> {
        if !(1..=255).contains(&id.len()) {
            return Err(KeyError::new(format!("a key's id has 1 to 255 bytes, not {}", id.len())));
        }
        let cipher = match bytes.len() {
            16 => KeyInit::new_from_slice(bytes).map(Cipher::Aes128),
            24 => KeyInit::new_from_slice(bytes).map(Cipher::Aes192),
            _ => KeyInit::new_from_slice(bytes).map(Cipher::Aes256),
        };
        let cipher = cipher.map_err(|_| {
            let size = bytes.len();
            KeyError::new(format!(
                "a key has 16, 24 or 32 bytes, and this has {size}{about_the_size}"
            ))
        })?;
        Ok(Self { id, cipher: Arc::new(cipher), salt: hash_of(0, &[b"content", bytes]) })
    }

    /// The id.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn encrypt(
        &self,
        nonce: &Nonce,
        header: &[u8],
        text: &mut [u8],
    ) -> aead::Result<Tag> {
        match &*self.cipher {
            Cipher::Aes128(cipher) => cipher.encrypt_inout_detached(nonce, header, text.into()),
            Cipher::Aes192(cipher) => cipher.encrypt_inout_detached(nonce, header, text.into()),
            Cipher::Aes256(cipher) => cipher.encrypt_inout_detached(nonce, header, text.into()),
        }
    }

    pub(super) fn hash_of(&self, plaintext: &[u8]) -> u128 {
        hash_of(self.salt, &[plaintext])
    }

    pub(super) fn decrypt(
        &self,
        nonce: &Nonce,
        header: &[u8],
        text: &mut [u8],
        tag: &Tag,
    ) -> aead::Result<()> {
        match &*self.cipher {
            Cipher::Aes128(it) => it.decrypt_inout_detached(nonce, header, text.into(), tag),
            Cipher::Aes192(it) => it.decrypt_inout_detached(nonce, header, text.into(), tag),
            Cipher::Aes256(it) => it.decrypt_inout_detached(nonce, header, text.into(), tag),
        }
    }
}

/// `text` without what an editor or a `.env` file leaves around it.
pub(super) fn unwrapped(text: &str) -> &str {
    text.trim_matches(|it: char| it.is_whitespace() || matches!(it, '\u{feff}' | '"' | '\''))
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("id", &self.id).finish_non_exhaustive()
    }
}

/// Why a [`Key`] or a [`Keyring`](super::Keyring) could not be made. It quotes none of its input.
#[derive(Clone, Debug)]
pub struct KeyError(String);

impl KeyError {
    pub(super) fn new(why: impl Into<String>) -> Self {
        Self(why.into())
    }
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for KeyError {}
