//! Opens the socket ourselves, which gives us rustls as we configure it.

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{address::Address, errors::from_io};
use crate::wire::Result;

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) async fn open(address: &Address) -> Result<Box<dyn Io>> {
    let host = address.uri.authority.host.as_str();
    let tcp = TcpStream::connect((host, address.uri.authority.port))
        .await
        .and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp))
        .map_err(|error| from_io(&error))?;
    #[cfg(feature = "tls")]
    if address.uri.scheme == lapin::uri::AMQPScheme::AMQPS {
        return Ok(Box::new(address.tls.clone().handshake(host, tcp).await?));
    }
    Ok(Box::new(tcp))
}
