//! Opens the socket ourselves, which gives us rustls as we configure it.

use lapin::uri::AMQPUri;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::errors::from_io;
use crate::{transport::Config, wire::Result};

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[cfg_attr(not(feature = "tls"), expect(unused_variables))]
pub(super) async fn open(address: &AMQPUri, options: &Config) -> Result<Box<dyn Io>> {
    let host = address.authority.host.as_str();
    let tcp = TcpStream::connect((host, address.authority.port))
        .await
        .and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp))
        .map_err(|error| from_io(&error))?;
    #[cfg(feature = "tls")]
    if address.scheme == lapin::uri::AMQPScheme::AMQPS {
        let tls = options.tls.clone().unwrap_or_default();
        return Ok(Box::new(tls.handshake(host, tcp).await?));
    }
    Ok(Box::new(tcp))
}
