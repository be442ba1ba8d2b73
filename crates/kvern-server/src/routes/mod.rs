//! Which path does what.

mod blocks;
mod chat;
mod completion;
mod embeddings;
mod infill;
mod info;
mod messages;
mod metrics;
mod openai;
mod page;
mod rerank;
mod responses;
mod routers;
mod slots;
mod text;
mod text_completion;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::{Router, middleware};

use crate::app::Frontend;
use crate::error::ApiError;
use crate::{access, error, log};

pub fn router(frontend: Arc<Frontend>) -> Router {
    let routes = [
        (&["/"][..], get(page::get)),
        (&["/health", "/v1/health", "/health_generate"], get(info::health)),
        (&["/props"], get(info::props)),
        (&["/models", "/v1/models"], get(info::models)),
        (&["/v1/models/{*id}"], get(info::model)),
        (&["/metrics"], get(metrics::get)),
        (&["/slots"], get(slots::list)),
        (&["/slots/{id}"], post(slots::act)),
        (&["/tokenize"], post(text::tokenize)),
        (&["/detokenize"], post(text::detokenize)),
        (&["/apply-template"], post(text::apply_template)),
        (&["/completion", "/completions"], post(completion::post)),
        (&["/v1/completions"], post(text_completion::post)),
        (&["/chat/completions", "/v1/chat/completions"], post(chat::post)),
        (
            &["/chat/completions/input_tokens", "/v1/chat/completions/input_tokens"],
            post(text::count_tokens),
        ),
        (&["/v1/messages"], post(messages::post)),
        (&["/v1/messages/count_tokens"], post(messages::count_tokens)),
        (&["/responses", "/v1/responses"], post(responses::post)),
        (&["/responses/input_tokens", "/v1/responses/input_tokens"], post(responses::count_tokens)),
        (&["/infill"], post(infill::post)),
        (&["/embedding", "/embeddings"], post(embeddings::native)),
        (&["/v1/embeddings"], post(embeddings::openai)),
        (&["/rerank", "/reranking", "/v1/rerank", "/v1/reranking"], post(rerank::post)),
        (&["/v1/chat/completions/render"], post(routers::render_chat)),
        (&["/v1/messages/render"], post(routers::render_messages)),
        (&["/v1/responses/render"], post(routers::render_response)),
        (&["/v1/completions/render"], post(routers::render_completion)),
        (&["/get_load"], get(routers::load)),
        (
            &["/get_model_info", "/get_server_info", "/model_info", "/server_info"],
            get(routers::describe),
        ),
    ];
    let mut router = Router::new();
    for (paths, route) in routes {
        router = paths.iter().fold(router, |router, path| router.route(path, route.clone()));
    }
    router
        .fallback(|uri: Uri| async move {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(|method: Method, uri: Uri| async move {
            let message = format!("{} does not take the method {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .layer(middleware::from_fn_with_state(Arc::clone(&frontend), access::guard))
        .layer(middleware::from_fn(error::reshape))
        .layer(middleware::from_fn(log::record))
        .with_state(frontend)
}
