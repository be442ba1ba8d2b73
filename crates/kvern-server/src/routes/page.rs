//! The chat page, as one document that may run only its own script and call only this server.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};

use crate::app::{Frontend, random_id};
use crate::error::{ApiError, Result};

const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("../page/server.js"),
    include_str!("../page/figures.js"),
    include_str!("../page/markdown.js"),
    include_str!("../page/storage.js"),
    include_str!("../page/page.js"),
);

pub async fn get(State(server): State<Arc<Frontend>>) -> Result<Response> {
    if !server.options.page {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "the page is turned off by --no-webui"));
    }
    let nonce = random_id();
    let page = include_str!("../page/index.html")
        .replace("<style", &format!("<style nonce=\"{nonce}\""))
        .replace("<script", &format!("<script nonce=\"{nonce}\""))
        .replace("/*STYLE*/", include_str!("../page/page.css"))
        .replace("/*SCRIPT*/", SCRIPT)
        .replace("/*MARKDOWN-IT*/", include_str!("../page/vendor/markdown-it.umd.min.js"));
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    Ok(([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response())
}
