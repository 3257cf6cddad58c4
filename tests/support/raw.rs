//! Just enough AMQP, byte by byte, to publish what no library would and to see what is really stored.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{PASSWORD, World};

pub const HEADERS: u16 = 1 << 13;
pub const CORRELATION_ID: u16 = 1 << 10;
pub const MESSAGE_ID: u16 = 1 << 7;

pub fn short(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&[bytes.as_ref().len() as u8], bytes.as_ref()].concat()
}

pub fn long(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&(bytes.as_ref().len() as u32).to_be_bytes(), bytes.as_ref()].concat()
}

pub fn entry(name: impl AsRef<[u8]>, kind: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&short(name), &[kind][..], value.as_ref()].concat()
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}

pub struct RawClient(TcpStream);

impl RawClient {
    pub async fn connect(world: &World) -> Self {
        let mut this = Self(TcpStream::connect(world.address()).await.unwrap());
        this.0.write_all(b"AMQP\0\0\x09\x01").await.unwrap();
        this.read().await;
        let login = long(format!("\0{}\0{PASSWORD}", world.name));
        let tune = this
            .call(0, [10, 11], &[long(""), short("PLAIN"), login, short("en_US")].concat())
            .await;
        this.method(0, [10, 31], &[&tune[4..10], &[0, 0]].concat()).await;
        this.call(0, [10, 40], &[short(&world.name), vec![0, 0]].concat()).await;
        this.call(1, [20, 10], &[0]).await;
        this.call(1, [85, 10], &[0]).await;
        this
    }

    pub async fn publish(
        &mut self,
        exchange: &str,
        key: &[u8],
        flags: u16,
        properties: &[u8],
        body: &[u8],
    ) {
        self.method(1, [60, 40], &[vec![0, 0], short(exchange), short(key), vec![1]].concat())
            .await;
        let head =
            [&[0, 60, 0, 0][..], &(body.len() as u64).to_be_bytes(), &flags.to_be_bytes()].concat();
        self.write(2, 1, &[&head, properties].concat()).await;
        self.write(3, 1, body).await;
        assert_eq!(self.read().await[..4], [0, 60, 0, 80], "not confirmed");
    }

    /// The properties and body of the next message, which must be small enough for one frame.
    pub async fn get(&mut self, queue: &str) -> (Vec<u8>, Vec<u8>) {
        let answer = self.call(1, [60, 70], &[vec![0, 0], short(queue), vec![1]].concat()).await;
        assert_eq!(answer[..4], [0, 60, 0, 71], "{queue} is empty");
        (self.read().await.split_off(12), self.read().await)
    }

    /// Declares a durable queue with these table entries. `false` if the broker refuses.
    pub async fn declare(&mut self, queue: &str, arguments: &[u8]) -> bool {
        let declare = [vec![0, 0], short(queue), vec![0b10], long(arguments)].concat();
        self.call(1, [50, 10], &declare).await[..4] == [0, 50, 0, 11]
    }

    /// The properties and bodies of a subscription's first `count` messages, each of one frame.
    pub async fn consume(
        &mut self,
        queue: &str,
        arguments: &[u8],
        count: u8,
    ) -> Vec<(Vec<u8>, Vec<u8>)> {
        self.call(1, [60, 10], &[0, 0, 0, 0, 0, count, 0]).await;
        let consume = [vec![0, 0], short(queue), short(""), vec![0], long(arguments)].concat();
        assert_eq!(self.call(1, [60, 20], &consume).await[..4], [0, 60, 0, 21], "refused");
        let mut messages = Vec::new();
        for _ in 0..count {
            self.read().await;
            messages.push((self.read().await.split_off(12), self.read().await));
        }
        messages
    }

    async fn call(&mut self, channel: u16, method: [u8; 2], arguments: &[u8]) -> Vec<u8> {
        self.method(channel, method, arguments).await;
        self.read().await
    }

    async fn method(&mut self, channel: u16, [class, method]: [u8; 2], arguments: &[u8]) {
        self.write(1, channel, &[&[0, class, 0, method], arguments].concat()).await;
    }

    async fn write(&mut self, kind: u8, channel: u16, payload: &[u8]) {
        self.0
            .write_all(&[&[kind][..], &channel.to_be_bytes(), &long(payload), &[0xCE]].concat())
            .await
            .unwrap();
    }

    async fn read(&mut self) -> Vec<u8> {
        self.0.read_exact(&mut [0; 3]).await.unwrap();
        let mut payload = vec![0; self.0.read_u32().await.unwrap() as usize + 1];
        self.0.read_exact(&mut payload).await.unwrap();
        payload.pop();
        payload
    }
}
