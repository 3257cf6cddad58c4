//! Keeps out other users of this machine, and other sites that are open in the browser.
//!
//! The token is in the path and not in a cookie, since a browser sends its cookies to every port of a host.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;

const POLICY: &str = "default-src 'none'; style-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

pub(super) async fn admit(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    let mut response = match refusal(&token, &request) {
        Some(why) => (StatusCode::FORBIDDEN, why).into_response(),
        None => next.run(request).await,
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-store"),
        // With none at all, a browser would give its own forms the origin `null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn refusal(token: &str, request: &Request) -> Option<&'static str> {
    let text = |name| request.headers().get(name).map(|it| it.to_str().unwrap_or_default());
    // Any port will do, since a tunnel may have another. Another name would be some site's, pointed at this machine.
    let is_loopback = |host: &&str| {
        host.parse::<Authority>()
            .is_ok_and(|it| ["127.0.0.1", "localhost", "[::1]"].contains(&it.host()))
    };
    let Some(host) = text(header::HOST).filter(is_loopback) else {
        return Some("The console answers only under the name 127.0.0.1 or localhost.");
    };
    let is_from_here = match text(header::ORIGIN) {
        Some(origin) => origin.strip_prefix("http://") == Some(host),
        None => [Method::GET, Method::HEAD].contains(request.method()),
    };
    if !is_from_here {
        return Some("This request does not come from one of the console's pages.");
    }
    let given = request.uri().path().split('/').nth(1).unwrap_or_default();
    bool::from(given.as_bytes().ct_ne(token.as_bytes()))
        .then_some("Open the whole address that the command printed.")
}
