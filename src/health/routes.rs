use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use serde_json::json;
use tower::Service;

use super::{Health, HealthStatus};

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Clone)]
pub(super) struct Routes {
    metrics: Option<Arc<dyn Fn() -> String + Send + Sync>>,
    version: String,
    alias: Option<String>,
    down_status: StatusCode,
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            metrics: None,
            version: String::new(),
            alias: None,
            down_status: StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// The HTTP routes. They are not authenticated.
impl Health {
    /// What `/metrics` and `/acemq-metrics` serve, such as `move || prometheus.render()`. Without it
    /// they are 404.
    pub fn metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.routes.metrics = Some(Arc::new(render));
        self
    }

    /// The service's version, for `/acemq-info`.
    pub fn version(mut self, version: impl Into<String>) -> Self {
        self.routes.version = version.into();
        self
    }

    /// A second path for `/acemq-health`.
    pub fn path(mut self, path: impl Into<String>) -> Self {
        self.routes.alias = Some(path.into());
        self
    }

    /// The status of `/acemq-health` when it is down. The default is 503.
    pub fn down_status(mut self, status: StatusCode) -> Self {
        self.routes.down_status = status;
        self
    }

    async fn answer(self, method: Method, path: String) -> (StatusCode, &'static str, String) {
        let plain = |status: StatusCode| (status, TEXT, format!("{status}\n"));
        let path = match path.as_str() {
            path if self.routes.alias.as_deref() == Some(path) => "/acemq-health",
            "/metrics" => "/acemq-metrics",
            path => path,
        };
        let is_read = method == Method::GET || method == Method::HEAD;
        match (path, &self.routes.metrics) {
            ("/livez" | "/readyz" | "/acemq-health" | "/acemq-metrics" | "/acemq-info", _)
                if !is_read =>
            {
                plain(StatusCode::METHOD_NOT_ALLOWED)
            }
            ("/livez", _) => plain(StatusCode::OK),
            ("/readyz", _) => plain(if self.is_ready().await {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            }),
            ("/acemq-health", _) => {
                let report = self.report().await;
                let status = if report.status() == HealthStatus::Down {
                    self.routes.down_status
                } else {
                    StatusCode::OK
                };
                (status, JSON, json!(report).to_string())
            }
            ("/acemq-metrics", Some(render)) => (StatusCode::OK, PROMETHEUS, render()),
            ("/acemq-info", _) => {
                let info = json!({
                    "library": env!("CARGO_PKG_NAME"),
                    "libraryVersion": env!("CARGO_PKG_VERSION"),
                    "name": self.broker.name(),
                    "version": self.routes.version,
                    "transport": if self.broker.memory().is_some() { "memory" } else { "rabbitmq" },
                });
                (StatusCode::OK, JSON, info.to_string())
            }
            _ => plain(StatusCode::NOT_FOUND),
        }
    }
}

impl<B> Service<Request<B>> for Health {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let answer = self.clone().answer(request.method().clone(), request.uri().path().to_owned());
        answer
            .map(|(status, content_type, body)| {
                let mut response = Response::new(body);
                *response.status_mut() = status;
                response
                    .headers_mut()
                    .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
                Ok(response)
            })
            .boxed()
    }
}
