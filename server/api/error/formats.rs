//! An error in the shape that a route's clients read. The path tells which, so no route has to.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::ApiError;

#[derive(Clone, Copy)]
pub(in crate::api) enum ErrorFormat {
    OpenAi,
    Anthropic,
    Ollama,
}

impl ErrorFormat {
    pub(in crate::api) fn of(path: &str) -> ErrorFormat {
        match path {
            _ if path.starts_with("/api/") => ErrorFormat::Ollama,
            _ if path.starts_with("/v1/messages") => ErrorFormat::Anthropic,
            _ => ErrorFormat::OpenAi,
        }
    }

    pub(in crate::api) fn body(self, error: &ApiError) -> Value {
        let message = error.to_string();
        let mut fields = match self {
            ErrorFormat::OpenAi => {
                let (r#type, code) = openai_type(error);
                json!({"message": message, "type": r#type, "code": code, "param": error.param()})
            }
            ErrorFormat::Anthropic => json!({"type": anthropic_type(error.status()), "message": message}),
            ErrorFormat::Ollama => json!({"error": message}),
        };
        if let (ApiError::Overflow(sizes), Some(fields)) = (error, fields.as_object_mut()) {
            fields.extend(json!(sizes).as_object().cloned().unwrap_or_default());
        }
        match self {
            ErrorFormat::OpenAi => json!({"error": fields}),
            ErrorFormat::Anthropic => json!({"type": "error", "error": fields}),
            ErrorFormat::Ollama => fields,
        }
    }
}

fn openai_type(error: &ApiError) -> (&'static str, Option<&'static str>) {
    match error {
        ApiError::Overflow(_) => ("exceed_context_size_error", Some("context_length_exceeded")),
        ApiError::Internal(_) | ApiError::CannotServe { .. } => ("server_error", None),
        ApiError::UnknownModel(_) => ("invalid_request_error", Some("model_not_found")),
        ApiError::NotLoaded(_) => ("invalid_request_error", Some("model_not_loaded")),
        ApiError::Unauthorized => ("authentication_error", Some("invalid_api_key")),
        ApiError::Foreign { .. } => ("permission_error", None),
        ApiError::NotServed(..) => ("not_supported_error", None),
        error if error.status().is_server_error() => ("unavailable_error", None),
        _ => ("invalid_request_error", None),
    }
}

fn anthropic_type(status: StatusCode) -> &'static str {
    match status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    }
}

/// The body is left for [`write_errors`].
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let header = match self.status() {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let mut response = (self.status(), header, ()).into_response();
        response.extensions_mut().insert(Arc::new(self));
        response
    }
}

/// The outermost middleware.
pub(in crate::api) async fn write_errors(request: Request, next: Next) -> Response {
    let format = ErrorFormat::of(request.uri().path());
    let mut response = next.run(request).await;
    let Some(error) = response.extensions_mut().remove::<Arc<ApiError>>() else { return response };
    response.headers_mut().remove(CONTENT_LENGTH);
    (response.into_parts().0, Json(format.body(&error))).into_response()
}
