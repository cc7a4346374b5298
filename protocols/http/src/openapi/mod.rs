//! [`Api`]: routes together with their descriptions, so that none can be missing from the OpenAPI document.
//!
//! A route names its query parameters and its bodies. They are defined in `components.json`.

use std::sync::LazyLock;

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{MethodFilter, on};
use serde_json::{Map, Value, json};
use triq_core::Role;

use crate::Shared;

/// What a route does. Unless it says otherwise, it takes nothing and answers 204, and it is for viewers if its
/// method is GET and for administrators if not.
#[derive(Clone, Copy)]
pub(crate) struct About {
    summary: &'static str,
    query: &'static str,
    body: Option<&'static str>,
    statuses: &'static [u16],
    reply: Option<&'static str>,
    is_open: bool,
    pub admits_management_tag: bool,
    role: Option<Role>,
}

pub(crate) const fn about(summary: &'static str) -> About {
    About {
        summary,
        query: "",
        body: None,
        statuses: &[204],
        reply: None,
        is_open: false,
        admits_management_tag: false,
        role: None,
    }
}

impl About {
    /// Names of parameters, with spaces between them.
    pub(crate) const fn query(self, query: &'static str) -> Self {
        Self { query, ..self }
    }

    /// The name of a schema, or `[Name]` for an array of them.
    pub(crate) const fn takes(self, body: &'static str) -> Self {
        Self { body: Some(body), ..self }
    }

    /// Answers 200 with a schema as in [`Self::takes`], or with `text` or `bytes`.
    pub(crate) const fn gives(self, reply: &'static str) -> Self {
        Self { reply: Some(reply), statuses: &[200], ..self }
    }

    pub(crate) const fn statuses(self, statuses: &'static [u16]) -> Self {
        Self { statuses, ..self }
    }

    /// Marks a route whose handler does only what its sender's permissions allow, and shows nothing else.
    pub(crate) const fn by_permission(self) -> Self {
        Self { role: Some(Role::Client), admits_management_tag: false, ..self }
    }

    /// Marks a viewers' route that also admits a user with the tag `management`. Its handler shows that user only the
    /// virtual hosts where it has a permission.
    pub(crate) const fn or_management_tag(self) -> Self {
        Self { admits_management_tag: true, ..self }
    }

    /// Marks a route that changes nothing, whatever its method.
    pub(crate) const fn for_viewers(self) -> Self {
        Self { role: Some(Role::Viewer), ..self }
    }

    pub(crate) const fn for_administrators(self) -> Self {
        Self { role: Some(Role::Administrator), admits_management_tag: false, ..self }
    }

    /// The least that its sender must be.
    pub(crate) fn role(self, method: &Method) -> Role {
        self.role.unwrap_or(if method == Method::GET { Role::Viewer } else { Role::Administrator })
    }

    /// Marks a route that needs no sign-in.
    pub(crate) const fn open(self) -> Self {
        Self { is_open: true, ..self }
    }
}

struct Operation {
    method: Method,
    path: String,
    tag: &'static str,
    about: About,
}

#[derive(Default)]
pub(crate) struct Api {
    pub router: Router<Shared>,
    operations: Vec<Operation>,
    tag: &'static str,
}

impl Api {
    /// The heading of the routes that follow.
    pub(crate) fn section(&mut self, tag: &'static str) {
        self.tag = tag;
    }

    /// `paths` has spaces between those that mean the same.
    pub(crate) fn add<T: 'static>(
        &mut self,
        method: Method,
        paths: &str,
        handler: impl Handler<T, Shared>,
        about: About,
    ) {
        let filter = MethodFilter::try_from(method.clone()).expect("a standard method");
        for path in paths.split_whitespace() {
            let mut route = on(filter, handler.clone());
            // Someone who lists or deletes by a filter that is ignored would act on everything.
            if method == Method::DELETE
                || about.query.split_whitespace().any(|name| ["limit", "client"].contains(&name))
            {
                route = route.route_layer(axum::middleware::from_fn_with_state(about.query, crate::v5::refuse_unknown));
            }
            if !about.is_open {
                route =
                    route.route_layer(axum::middleware::from_fn_with_state(about.role(&method), crate::guard::require));
            }
            self.router = std::mem::take(&mut self.router).route(path, route);
            self.describe(method.clone(), path.replace("{*", "{"), about);
        }
    }

    /// Documents a route that the router does not list, because a handler matches it for itself.
    pub(crate) fn describe(&mut self, method: Method, path: String, about: About) {
        self.operations.push(Operation { method, path, tag: self.tag, about });
    }

    /// `prefix` may be empty.
    pub(crate) fn include(&mut self, prefix: &str, other: Self) {
        let router = std::mem::take(&mut self.router);
        self.router = if prefix.is_empty() { router.merge(other.router) } else { router.nest(prefix, other.router) };
        let moved = |operation: Operation| Operation { path: format!("{prefix}{}", operation.path), ..operation };
        self.operations.extend(other.operations.into_iter().map(moved));
    }

    fn document(&self) -> Value {
        let mut paths = json!({});
        for operation in &self.operations {
            paths[&operation.path][operation.method.as_str().to_ascii_lowercase()] = operation.document();
        }
        json!({
            "openapi": "3.1.0",
            "info": {
                "title": "triq",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "`/api/v5` has EMQX's shape, and the rest of `/api` has RabbitMQ's. Names in paths are \
                                percent-encoded. Until a user exists, loopback needs no sign-in.",
            },
            "security": [{"basic": []}, {"bearer": []}],
            "paths": paths,
            "components": serde_json::from_str::<Value>(include_str!("components.json")).expect("a test reads it"),
        })
    }
}

impl Operation {
    fn document(&self) -> Value {
        let About { summary, query, body, statuses, reply, is_open, .. } = self.about;
        let in_path = self.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameters: Vec<Value> = in_path
            .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
            .chain(query.split_whitespace().map(|name| json!({"$ref": format!("#/components/parameters/{name}")})))
            .collect();
        let failure = match &self.path {
            path if path.starts_with("/api/v5/") => "Error",
            path if path.starts_with("/api/") => "ManagementError",
            _ => "text",
        };
        let response = |description, schema: Option<&str>| {
            Value::from_iter(
                [("description", json!(description))].into_iter().chain(schema.map(|it| ("content", content(it)))),
            )
        };
        let mut responses: Map<_, _> =
            statuses.iter().map(|status| (status.to_string(), response("Done", reply))).collect();
        responses.insert("default".into(), response("Refused or failed", Some(failure)));
        let words = self.path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let id = words.fold(self.method.as_str().to_ascii_lowercase(), |id, word| id + "_" + word);
        let mut document = json!({
            "operationId": id, "tags": [self.tag], "summary": summary, "parameters": parameters, "responses": responses,
        });
        if let Some(body) = body {
            document["requestBody"] = json!({"required": true, "content": content(body)});
        }
        if is_open {
            document["security"] = json!([]);
        } else {
            document["x-role"] = json!(self.about.role(&self.method));
        }
        if self.about.admits_management_tag {
            document["x-management-tag"] = true.into();
        }
        document
    }
}

fn content(schema: &str) -> Value {
    let reference = |name: &str| json!({"$ref": format!("#/components/schemas/{name}")});
    match schema.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(item) => json!({"application/json": {"schema": {"type": "array", "items": reference(item)}}}),
        None if schema == "bytes" => json!({"application/octet-stream": {}}),
        None if schema == "text" => json!({"text/plain": {"schema": {"type": "string"}}}),
        None => json!({"application/json": {"schema": reference(schema)}}),
    }
}

pub(crate) async fn serve() -> impl IntoResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| crate::api().document().to_string());
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn references(value: &Value) -> Vec<&str> {
        match value {
            Value::Array(items) => items.iter().flat_map(references).collect(),
            Value::Object(fields) => fields.values().flat_map(references).chain(value["$ref"].as_str()).collect(),
            _ => Vec::new(),
        }
    }

    #[test]
    fn every_parameter_and_schema_that_a_route_names_is_defined() {
        let document = crate::api().document();
        let mut undefined = references(&document);
        assert!(undefined.contains(&"#/components/schemas/Redriven"));
        undefined.retain(|reference| document.pointer(&reference[1..]).is_none());
        assert_eq!(undefined, [""; 0]);
    }
}
