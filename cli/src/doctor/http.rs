//! `GET`s from the management API. No error here quotes its URL, since that may hold a password.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{
    Request, StatusCode,
    header::{AUTHORIZATION, HeaderValue},
};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tower_rabbitmq::{BoxError, Bytes, Settings, inspect::Login};
use tower_rabbitmq_layers::format::describe;
use url::Url;

use crate::failed::{Exit, Failed, Result};

const TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: usize = 64 << 20;

/// It follows no redirect and uses no proxy, so the login goes to the given host alone.
pub(super) struct Http {
    client: Client<HttpsConnector<HttpConnector>, Empty<Bytes>>,
    /// Up to `/api`, with no login.
    pub(super) base: String,
    authorization: HeaderValue,
    pub(super) is_on_a_broker_host: bool,
}

impl Http {
    pub(super) fn new(url: &str, login: &Login) -> Result<Self> {
        let url = parse(url.trim())?;
        let credentials = credentials(&url, login)?;

        let config = if url.scheme() == "https" {
            login.tls_config()
        } else {
            Login::of(&Settings::default())?.tls_config()
        }?;
        let mut connector = HttpsConnectorBuilder::new().with_tls_config(config).https_or_http();
        // The name is that of the broker's certificate, and says nothing about another host's.
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_on_a_broker_host =
            login.hosts.iter().any(|it| it.trim_matches(['[', ']']).eq_ignore_ascii_case(host));
        if let Some(name) = login.server_name().filter(|_| is_on_a_broker_host) {
            let name = name.to_owned().try_into().map_err(Failed::bad_input)?;
            connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
        }

        let mut authorization =
            HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(credentials)))
                .map_err(Failed::bad_input)?;
        authorization.set_sensitive(true);
        let prefix = url.path().trim_end_matches('/').trim_end_matches("/api");
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector.enable_http1().build()),
            base: format!("{}{prefix}/api", url.origin().ascii_serialization()),
            authorization,
            is_on_a_broker_host,
        })
    }

    /// `None` if there is no such thing. Each name in `path` must have passed through [`encode`].
    pub(super) async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        self.read(path, false).await
    }

    /// As [`find`](Self::find), and also `None` if the login may not ask.
    pub(super) async fn find_if_allowed<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<T>> {
        self.read(path, true).await
    }

    async fn read<T: DeserializeOwned>(
        &self,
        path: &str,
        may_be_refused: bool,
    ) -> Result<Option<T>> {
        let answer = timeout(TIMEOUT, self.fetch(path)).await;
        let why = match answer.unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}").into())) {
            // RabbitMQ 4.1 names a quorum queue's type twice, which a `Value` takes and a struct does not.
            Ok((StatusCode::OK, body)) => match serde_json::from_slice(&body).and_then(serde_json::from_value) {
                Ok(found) => return Ok(Some(found)),
                Err(_) => "the answer is not that of RabbitMQ's management API".to_owned(),
            },
            Ok((StatusCode::NOT_FOUND, _)) => return Ok(None),
            Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) if may_be_refused => return Ok(None),
            Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
                "the login was refused; it needs the right password, access to the virtual host, and a tag such as `management`".to_owned()
            }
            Ok((other, _)) => format!("the answer was {other}"),
            Err(cause) => describe(&*cause),
        };
        Err(Failed(Exit::Failure, format!("cannot read {}/{path}: {why}", self.base)))
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.find(path).await?.ok_or_else(|| self.no_such(path))
    }

    pub(super) fn no_such(&self, path: &str) -> Failed {
        Failed::because(format_args!(
            "there is no {}/{path}; is that the management API of this broker?",
            self.base
        ))
    }

    async fn fetch(&self, path: &str) -> Result<(StatusCode, Bytes), BoxError> {
        let request = Request::get(format!("{}/{path}", self.base))
            .header(AUTHORIZATION, &self.authorization)
            .body(Empty::new())?;
        let response = self.client.request(request).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), LARGEST_ANSWER).collect().await?;
        Ok((status, body.to_bytes()))
    }
}

/// A name, as one segment of a path or one value of a query.
pub(super) fn encode(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

fn parse(url: &str) -> Result<Url> {
    let invalid =
        |why: &str| Failed::bad_input(format_args!("the management URL is not valid: {why}"));
    let is_http = |scheme: &str| ["http", "https"].contains(&&*scheme.to_ascii_lowercase());
    let Some((_, rest)) = url.split_once("://").filter(|(scheme, _)| is_http(scheme)) else {
        return Err(invalid("it must start with http:// or https://"));
    };
    // Read as written, part of such a password would become the host or the path, and be printed.
    if rest.find(['/', '\\', '?', '#']).is_some_and(|end| rest[end..].contains('@')) {
        return Err(invalid(r"write / \ ? # and @ in a password as %2F %5C %3F %23 and %40"));
    }
    Url::parse(url).map_err(|why| invalid(&why.to_string()))
}

/// As `username:password`.
fn credentials(url: &Url, login: &Login) -> Result<Vec<u8>> {
    if !url.username().is_empty() {
        let written = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        return Ok(percent_decode_str(&written).collect());
    }
    if login.uses_tls && url.scheme() == "http" {
        return Err(Failed::bad_input(
            "the broker's login is kept secret by TLS, so the management URL must start with https://, or have a login of its own",
        ));
    }
    Ok(format!("{}:{}", login.username, login.password()).into_bytes())
}
