//! AES-GCM, in AceMQ's format.

mod frame;
mod key;
mod keyring;

use std::sync::Arc;

use futures_util::FutureExt;
use tower::Layer;

use self::frame::Frame;
pub use self::{
    key::{Key, KeyError},
    keyring::Keyring,
};
use super::{
    Body, BodyError, BodyErrorKind, BodyLayer,
    blocking::by_size,
    form,
    steps::{Codec, Coding},
};
use crate::{Message, Outgoing};

/// Encrypts what goes out, and parks a delivery that is not encrypted with a key of its keyring.
///
/// Only the body is hidden and authenticated. Headers, properties and the routing key are not. To
/// use it with compression or a claim check, put them in one [`BodyLayer`].
///
/// ```
/// # use tower_rabbitmq_layers::body::{EncryptionLayer, KeyError};
/// # fn example(from_the_environment: &str) -> Result<(), KeyError> {
/// let encryption = EncryptionLayer::new(from_the_environment.parse()?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EncryptionLayer {
    keyring: Arc<Keyring>,
    content_type: Option<String>,
    allows_plaintext: bool,
    withholds_error_text: bool,
}

/// On a message, so that a second layer further in does not take it for one that came unencrypted.
#[derive(Clone)]
struct Decrypted;

impl EncryptionLayer {
    /// Writes with the keyring's first key, and reads with all of them.
    pub fn new(keyring: Keyring) -> Self {
        Self {
            keyring: Arc::new(keyring),
            content_type: None,
            allows_plaintext: false,
            withholds_error_text: true,
        }
    }

    /// The content type that a decrypted message gets. The format does not carry it, so by default
    /// it has none. The built-in extractors do not look at it.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.content_type = Some(content_type.into());
        self
    }

    /// Whether an unencrypted message is handled, for while its producers are being changed over.
    /// Meanwhile, whoever can publish to the queue needs no key.
    pub fn allow_plaintext(mut self, is_allowed: bool) -> Self {
        self.allows_plaintext = is_allowed;
        self
    }

    /// Whether the text of its messages' errors is [withheld](Message::withhold_error_text)
    /// from reasons and logs, as it is by default. Turn that off if your errors never quote a body.
    pub fn withhold_error_text(mut self, is_withheld: bool) -> Self {
        self.withholds_error_text = is_withheld;
        self
    }

    async fn encrypt(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        let keyring = self.keyring.clone();
        let body = outgoing.body().clone();
        let sealed = by_size(body.len(), move || frame::seal(keyring.writer(), &body)).await?;
        set_encrypted(outgoing, sealed);
        Ok(())
    }

    async fn decrypt(&self, message: &mut Message) -> Result<(), BodyError> {
        // For an unencrypted message too: in a batch, its error may quote another's body.
        if self.withholds_error_text {
            message.withhold_error_text();
        }
        if message.extension::<Decrypted>().is_some() {
            return Ok(());
        }
        if !self.is_encrypted(message) {
            return self.admit_unencrypted(message);
        }
        let keyring = self.keyring.clone();
        let body = message.body().clone();
        let open = move || {
            let frame = Frame::parse(&body)?;
            let plaintext = frame.open(&keyring)?;
            Ok((frame.key_in(&keyring).map(|key| key.hash_of(&plaintext)), plaintext))
        };
        let (hash, plaintext) = by_size(message.body().len(), open).await?;
        hash.into_iter().for_each(|hash| message.adopt_content_hash(hash));
        message.set_body(plaintext);
        message.properties_mut().content_type.clone_from(&self.content_type);
        message.insert_extension(Decrypted);
        Ok(())
    }

    /// A tool that moves messages may drop the content type. Our key's id is proof enough then.
    fn is_encrypted(&self, message: &Message) -> bool {
        form::has_encrypted_type(message.properties())
            || Frame::parse(message.body()).is_ok_and(|frame| frame.key_in(&self.keyring).is_some())
    }

    fn admit_unencrypted(&self, message: &Message) -> Result<(), BodyError> {
        if self.allows_plaintext {
            return Ok(());
        }
        let content_type = message.properties().content_type.as_deref().unwrap_or_default();
        let detail = format!(
            "the body is not encrypted (its content type is {content_type:?}), and \
             `EncryptionLayer::allow_plaintext` is off"
        );
        Err(BodyError::new(BodyErrorKind::NotEncrypted, detail))
    }
}

fn set_encrypted(outgoing: &mut Outgoing, sealed: Vec<u8>) {
    outgoing.set_body(sealed);
    outgoing.properties_mut().content_type = Some(form::ENCRYPTED_TYPE.to_owned());
}

impl Codec for EncryptionLayer {
    fn encode<'a>(&'a self, outgoing: &'a mut Outgoing) -> Coding<'a> {
        self.encrypt(outgoing).boxed()
    }

    fn decode<'a>(&'a self, message: &'a mut Message) -> Coding<'a> {
        self.decrypt(message).boxed()
    }

    fn encode_at_once(&self, outgoing: &mut Outgoing) -> Result<(), BodyError> {
        let sealed = frame::seal(self.keyring.writer(), outgoing.body())?;
        set_encrypted(outgoing, sealed);
        Ok(())
    }
}

impl<S> Layer<S> for EncryptionLayer {
    type Service = Body<S>;

    fn layer(&self, inner: S) -> Body<S> {
        BodyLayer::new().encryption(self.clone()).layer(inner)
    }
}
