//! Who may ask: API keys, and the guards that keep web pages away from a local server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::app::Frontend;
use crate::error::{ApiError, Result};

pub async fn guard(State(server): State<Arc<Frontend>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let origins = &server.options.cors_origins;
    let allowed_origin = headers.get(header::ORIGIN).cloned().filter(|origin| {
        let is_origin = |given: &str| given.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        origins.iter().any(|given| match given.as_str() {
            "*" => true,
            "localhost" => origin.to_str().is_ok_and(is_on_this_machine),
            given => is_origin(given.trim_end_matches('/')),
        })
    });
    let is_options = request.method() == Method::OPTIONS;
    let is_preflight = is_options && headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if allowed_origin.is_some() && is_options {
        // llama-server answers a browser's preflight with 200, whatever the answer.
        preflight(if is_preflight { StatusCode::OK } else { StatusCode::NO_CONTENT }, headers)
    } else {
        match check(&server, request.uri().path(), headers, allowed_origin.is_some()) {
            Ok(()) => next.run(request).await,
            // The browser takes the missing headers for a no, and the log has the cause.
            Err(error) if is_preflight => (Extension(error.cause()), ()).into_response(),
            Err(error) => error.into_response(),
        }
    };
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    }
    response
}

fn is_on_this_machine(origin: &str) -> bool {
    let name = origin.split_once("://").map(|(_, host)| host_name(host).to_ascii_lowercase());
    name.is_some_and(|name| {
        name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    })
}

fn preflight(status: StatusCode, asked: &HeaderMap) -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let mut response = (status, allowed).into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

fn check(
    server: &Frontend,
    path: &str,
    headers: &HeaderMap,
    is_allowed_origin: bool,
) -> Result<()> {
    if matches!(path, "/health" | "/v1/health") {
        return Ok(());
    }
    let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
    let keys = &server.options.api_keys;
    let host = text("host").unwrap_or_default();

    // DNS rebinding: a site that points its own name at 127.0.0.1 passes the check of the origin.
    // A server with keys is safe from that, since the site has none.
    let name = host_name(&host).to_ascii_lowercase();
    let is_allowed =
        server.options.hosts.iter().any(|host| host_name(host).eq_ignore_ascii_case(&name));
    if server.is_loopback && keys.is_empty() && !is_allowed && !is_private(&name) {
        return forbidden(format!(
            "the Host {name:?} is not a name of this machine: start the server with --allow-host"
        ));
    }

    // Behind a proxy that rewrites Host, only Sec-Fetch-Site tells that the origin is the same.
    if let Some(origin) = text("origin")
        && !is_allowed_origin
        && text("sec-fetch-site").is_none_or(|site| site != "same-origin")
        && origin.split_once("://").is_none_or(|(_, site)| !site.eq_ignore_ascii_case(&host))
    {
        return forbidden(format!(
            "the Origin {origin:?} has no access: start the server with --cors-origins"
        ));
    }

    let is_key =
        |given: &str| keys.iter().any(|key| key.as_bytes().ct_eq(given.trim().as_bytes()).into());
    let is_bearer = |value: &str| {
        let parts = value.split_once(' ');
        parts.is_some_and(|(scheme, key)| scheme.eq_ignore_ascii_case("bearer") && is_key(key))
    };
    if keys.is_empty()
        || path == "/"
        || text("authorization").is_some_and(|value| is_bearer(&value))
        || text("x-api-key").is_some_and(|value| is_key(&value))
    {
        return Ok(());
    }
    let message = "Invalid API Key: send the server's key as `Authorization: Bearer KEY`";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message))
}

fn host_name(host: &str) -> &str {
    match host.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => host.split(':').next(),
    }
    .unwrap_or(host)
}

/// Whether no one can register `name`. One without a dot is `localhost`, a machine's own name or a
/// proxy's name for its upstream.
fn is_private(name: &str) -> bool {
    !name.contains('.')
        || name.parse::<IpAddr>().is_ok()
        || [".localhost", ".internal"].iter().any(|ending| name.ends_with(ending))
}
