//! Routes that describe themselves: adding one to [`Api`] puts its handler's types in the OpenAPI document.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::handler::Handler;
use axum::http::header;
use axum::routing::{MethodFilter, get, on};
use axum::{Json, Router};
use blitz_wire::{Code, ErrorBody};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::plumbing::{Body, Failure, Id, Query, Shared, status_of};
use crate::daemon::Daemon;

const ROUTE: &str = "/v1/openapi.json";

pub struct Api {
    router: Router<Arc<Daemon>>,
    /// Describing takes time, so it waits until somebody asks.
    operations: Vec<Operation>,
}

struct Operation {
    method: &'static str,
    path: &'static str,
    summary: &'static str,
    describe: fn(&mut Schemas, &mut Value),
}

/// A field with a default may be left out of a request, and is in every answer.
pub struct Schemas {
    requests: SchemaGenerator,
    answers: SchemaGenerator,
}

/// An argument or the result of a handler.
pub trait Described {
    fn describe(schemas: &mut Schemas, operation: &mut Value);
}

pub trait Signature<Arguments> {
    fn describe(schemas: &mut Schemas, operation: &mut Value);
}

macro_rules! signatures {
    ($(($($argument:ident),+))+) => {$(
        impl<F, R, $($argument: Described),+> Signature<($($argument,)+)> for F
        where
            F: FnOnce($($argument),+) -> R,
            R: Future<Output: Described>,
        {
            fn describe(schemas: &mut Schemas, operation: &mut Value) {
                $($argument::describe(schemas, operation);)+
                R::Output::describe(schemas, operation);
            }
        }
    )+};
}

signatures!((A)(A, B)(A, B, C));

impl Api {
    pub fn new() -> Self {
        let describe =
            |_: &mut Schemas, operation: &mut Value| answer(operation, "application/json", json!({"type": "object"}));
        Self {
            router: Router::new(),
            operations: vec![Operation { method: "get", path: ROUTE, summary: "This document", describe }],
        }
    }

    pub fn get<H: Handler<T, Arc<Daemon>> + Signature<A>, T: 'static, A>(
        self,
        path: &'static str,
        handler: H,
        summary: &'static str,
    ) -> Self {
        self.add(MethodFilter::GET, handler, Operation { method: "get", path, summary, describe: H::describe })
    }

    pub fn post<H: Handler<T, Arc<Daemon>> + Signature<A>, T: 'static, A>(
        self,
        path: &'static str,
        handler: H,
        summary: &'static str,
    ) -> Self {
        self.add(MethodFilter::POST, handler, Operation { method: "post", path, summary, describe: H::describe })
    }

    fn add<T: 'static>(
        mut self,
        method: MethodFilter,
        handler: impl Handler<T, Arc<Daemon>>,
        operation: Operation,
    ) -> Self {
        self.router = self.router.route(operation.path, on(method, handler));
        self.operations.push(operation);
        self
    }

    pub fn finish(self) -> Router<Arc<Daemon>> {
        let operations = Arc::new(self.operations);
        let serve = async move || ([(header::CONTENT_TYPE, "application/json")], document(&operations).to_string());
        self.router.route(ROUTE, get(serve))
    }
}

fn document(operations: &[Operation]) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas =
        Schemas { requests: settings.clone().into_generator(), answers: settings.for_serialize().into_generator() };
    let failures = failures(&mut schemas);
    let mut paths = json!({});
    for Operation { method, path, summary, describe } in operations {
        let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !matches!(*word, "" | "v1"));
        let id = Vec::from_iter([*method].into_iter().chain(words)).join("_");
        let mut operation = json!({"operationId": id, "summary": summary, "parameters": []});
        for status in failures.keys() {
            operation["responses"][status] = json!({"$ref": format!("#/components/responses/{status}")});
        }
        describe(&mut schemas, &mut operation);
        paths[path][method] = operation;
    }
    let mut definitions = schemas.answers.take_definitions(true);
    definitions.extend(schemas.requests.take_definitions(true));
    let description = "HTTP on a Unix socket. The caller is whoever connects, so there is no authentication.";
    json!({
        "openapi": "3.1.0",
        "info": {"title": "blitzd", "version": blitz_wire::VERSION, "description": description},
        "paths": paths,
        "components": {"schemas": definitions, "responses": failures},
    })
}

/// For each status, an error with one of the codes that it goes with.
fn failures(schemas: &mut Schemas) -> BTreeMap<String, Value> {
    let mut codes = BTreeMap::<u16, Vec<Code>>::new();
    let all: Vec<Code> = serde_json::from_value(schemars::schema_for!(Code).to_value()["enum"].take())
        .expect("the codes are a plain list");
    all.into_iter().for_each(|code| codes.entry(status_of(code).as_u16()).or_default().push(code));
    let body = schemas.answers.subschema_for::<ErrorBody>();
    let response = |codes: Vec<Code>| {
        let narrowed = json!({"properties": {"error": {"properties": {"code": {"enum": codes}}}}});
        json!({"description": "A failure", "content": {"application/json": {"schema": {"allOf": [body, narrowed]}}}})
    };
    codes.into_iter().map(|(status, codes)| (status.to_string(), response(codes))).collect()
}

pub fn answer(operation: &mut Value, media_type: &str, schema: Value) {
    operation["responses"]["200"] = json!({"description": "Success", "content": {media_type: {"schema": schema}}});
}

fn parameter(operation: &mut Value, parameter: Value) {
    operation["parameters"].as_array_mut().into_iter().for_each(|all| all.push(parameter.clone()));
}

impl Described for Shared {
    fn describe(_: &mut Schemas, _: &mut Value) {}
}

impl Described for Id {
    fn describe(_: &mut Schemas, operation: &mut Value) {
        parameter(
            operation,
            json!({"name": "id", "in": "path", "required": true, "schema": {"type": "string", "minLength": 1}}),
        );
    }
}

impl<T: JsonSchema> Described for Query<T> {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        let fields = T::json_schema(&mut schemas.requests).to_value();
        for (name, schema) in fields["properties"].as_object().into_iter().flatten() {
            parameter(operation, json!({"name": name, "in": "query", "schema": schema}));
        }
    }
}

impl<T: JsonSchema> Described for Body<T> {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        operation["requestBody"] =
            json!({"content": {"application/json": {"schema": schemas.requests.subschema_for::<T>()}}});
    }
}

impl<T: JsonSchema> Described for Json<T> {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        answer(operation, "application/json", schemas.answers.subschema_for::<T>().to_value());
    }
}

impl<T: Described> Described for Result<T, Failure> {
    fn describe(schemas: &mut Schemas, operation: &mut Value) {
        T::describe(schemas, operation);
    }
}
