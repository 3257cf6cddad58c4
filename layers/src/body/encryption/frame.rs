//! An encrypted body: `AE 01`, the length of the key's id, that id, the nonce, the ciphertext and the
//! tag. All that comes before the nonce is authenticated too.

use aes_gcm::aead::Generate;

use super::{
    Key, Keyring,
    key::{Nonce, Tag},
};
use crate::body::{
    BodyError, BodyErrorKind,
    form::{self, ENCRYPTED},
};

pub(super) fn seal(key: &Key, plaintext: &[u8]) -> Result<Vec<u8>, BodyError> {
    seal_with(&Nonce::generate(), key, plaintext)
}

fn seal_with(nonce: &Nonce, key: &Key, plaintext: &[u8]) -> Result<Vec<u8>, BodyError> {
    let id = key.id().as_bytes();
    let id_length = u8::try_from(id.len()).expect("a key's id is checked when the key is made");
    let header = [ENCRYPTED, &[id_length], id].concat();

    // The tag's room is part of it, so that a large body is not copied again for that.
    let mut sealed = [&header, &nonce[..], plaintext, &Tag::default()].concat();
    let (ciphertext, tag) = sealed[header.len() + nonce.len()..].split_at_mut(plaintext.len());
    let made = key.encrypt(nonce, &header, ciphertext).map_err(|_| {
        BodyError::new(BodyErrorKind::TooLarge, "the body is over AES-GCM's limit of 64 GiB")
    })?;
    tag.copy_from_slice(&made);
    Ok(sealed)
}

pub(super) struct Frame<'a> {
    header: &'a [u8],
    key_id: &'a [u8],
    nonce: Nonce,
    ciphertext: &'a [u8],
    tag: Tag,
}

impl<'a> Frame<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Self, BodyError> {
        let malformed = |detail: &str| BodyError::new(BodyErrorKind::Malformed, detail);
        if let Some(frame) = Self::split(body) {
            return Ok(frame);
        }
        Err(match (body, form::missing_layer(body)) {
            ([] | [0xAE] | [0xAE, 0x01, ..], _) => malformed("the encrypted body is cut short"),
            ([0xAE, version, ..], _) => {
                malformed(&format!("the body is encrypted in version {version}, and we read 1"))
            }
            (_, Some(hint)) => {
                BodyError::new(BodyErrorKind::WrongOrder, format!("it cannot be decrypted: {hint}"))
            }
            _ => malformed("its content type says encrypted, but the body is not in that format"),
        })
    }

    fn split(body: &'a [u8]) -> Option<Self> {
        let (&id_length, rest) = body.strip_prefix(ENCRYPTED)?.split_first()?;
        let (key_id, rest) = rest.split_at_checked(id_length.into())?;
        let header = &body[..body.len() - rest.len()];
        let (&nonce, rest) = rest.split_first_chunk::<12>()?;
        let (ciphertext, &tag) = rest.split_last_chunk::<16>()?;
        Some(Self { header, key_id, nonce: nonce.into(), ciphertext, tag: tag.into() })
    }

    pub(super) fn key_in<'k>(&self, keyring: &'k Keyring) -> Option<&'k Key> {
        keyring.find(self.key_id)
    }

    pub(super) fn open(&self, keyring: &Keyring) -> Result<Vec<u8>, BodyError> {
        let id = String::from_utf8_lossy(self.key_id);
        let Some(key) = self.key_in(keyring) else {
            let detail = format!("the keyring has no key {id:?}, which the body is encrypted with");
            return Err(BodyError::new(BodyErrorKind::UnknownKey, detail));
        };
        let mut plaintext = self.ciphertext.to_vec();
        key.decrypt(&self.nonce, self.header, &mut plaintext, &self.tag).map_err(|_| {
            let detail =
                format!("the body was changed or cut, or its key {id:?} differs from ours");
            BodyError::new(BodyErrorKind::NotAuthentic, detail)
        })?;
        Ok(plaintext)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_test_vector_is_written_byte_for_byte() {
        let key = Key::from_bytes("2026-01", Vec::from_iter(0..32)).unwrap();
        let nonce = Nonce::from_fn(|index| index as u8);
        assert_eq!(
            hex::encode(seal_with(&nonce, &key, b"hello").unwrap()),
            "ae0107323032362d3031000102030405060708090a0b2f67ba77aa632797b83b1f88ef1394bb9ff6e85641"
        );
    }
}
