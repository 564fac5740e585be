//! One function for each route. Each runs on a thread of its own.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, StatusCode};
use rekindle_agent::protocol::{CHUNK_BYTES, ProcessSpec, Terminal, WindowSize};
use rekindle_disk::protocol::{Refusal, RefusalKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::body::{BodyReader, BodyWriter, StreamedBody, streamed};
use super::create::{CreateBody, check_variables};
use crate::agent::Process;
use crate::detach::launch;
use crate::output::Stream;
use crate::registry::{Registry, STOP_TIMEOUT, State, Vm};

const PREFIX: &str = "/rekindle/vms";
const MAX_JSON_BYTES: u64 = 2 << 20;

type Response = hyper::Response<Either<Full<Bytes>, StreamedBody>>;
/// What is left to do once a response's head is on its way.
type Rest = Box<dyn FnOnce()>;
type Answer = Result<(Response, Option<Rest>), Fault>;

struct Fault(StatusCode, String);

impl From<Refusal> for Fault {
    fn from(Refusal { kind, message }: Refusal) -> Self {
        let is_trust = kind == RefusalKind::Trust;
        Self(if is_trust { StatusCode::FORBIDDEN } else { StatusCode::BAD_REQUEST }, message)
    }
}

fn bad(why: impl ToString) -> Fault {
    Refusal::failed(why).into()
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ListQuery {
    all: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileQuery {
    path: String,
    #[serde(default)]
    follow_link: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StopBody {
    timeout_seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ExecBody {
    command: Vec<String>,
    #[serde(default)]
    env: Vec<String>,
    user: Option<String>,
    working_dir: Option<String>,
    terminal: Option<WindowSize>,
    #[serde(default)]
    interactive: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignalBody {
    signal: u8,
    process: Option<i32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResizeBody {
    rows: u16,
    columns: u16,
    process: Option<i32>,
}

pub struct Service {
    pub registry: Registry,
    pub keeper: Box<dyn Fn() -> Command + Send + Sync>,
}

impl Service {
    pub fn answer(&self, request: Request<Incoming>, responder: oneshot::Sender<Response>) {
        let (response, rest) = self.route(request).unwrap_or_else(|fault| (fault.into(), None));
        // If the client has gone, the rest finds that out.
        drop(responder.send(response));
        rest.into_iter().for_each(|rest| rest());
    }

    fn route(&self, request: Request<Incoming>) -> Answer {
        let (head, body) = request.into_parts();
        let (method, path) = (head.method.as_str(), head.uri.path());
        let query = head.uri.query().unwrap_or_default();
        let mut body = BufReader::with_capacity(CHUNK_BYTES, BodyReader::new(body));
        let no_route =
            || Fault(StatusCode::NOT_FOUND, format!("there is no route {method} {path}"));
        let parts = Vec::from_iter(path.strip_prefix(PREFIX).ok_or_else(no_route)?.split('/'));
        match (method, &parts[..]) {
            ("GET", [""]) => self.list(parse_query(query)?),
            ("POST", [""]) => self.create(&read_all(body)?),
            ("GET", ["", name]) => reply(StatusCode::OK, &self.find(name)?.info()?),
            ("POST", ["", name, "stop"]) => {
                let StopBody { timeout_seconds } = parse_body(body)?;
                let timeout = timeout_seconds.map(|seconds| Duration::from_secs(seconds.into()));
                done(self.find(name)?.stop(timeout.unwrap_or(STOP_TIMEOUT)))
            }
            ("POST", ["", name, "checkpoint"]) => {
                let report = self.find(name)?.checkpoint(&parse_body(body)?, |_| ())?;
                reply(StatusCode::CREATED, &report)
            }
            ("POST", ["", name, "fork"]) => {
                let vms =
                    self.find(name)?.fork(&parse_body(body)?, &self.registry, &self.keeper)?;
                reply(StatusCode::CREATED, &json!({ "vms": vms }))
            }
            ("GET", ["", name, "logs"]) => {
                let vm = self.find(name)?;
                let query = parse_query(query)?;
                stream("application/octet-stream", move |mut to| {
                    vm.logs(query, move || to.has_reader(), |_, data| to.write_all(data))
                })
            }
            ("POST", ["", name, "exec"]) => {
                // What follows the JSON is the process's input.
                let mut json =
                    serde_json::Deserializer::from_reader((&mut body).take(MAX_JSON_BYTES));
                let request = ExecBody::deserialize(&mut json).map_err(bad)?;
                exec(&self.find(name)?, request, body)
            }
            ("POST", ["", name, "signal"]) => {
                let SignalBody { signal, process } = parse_body(body)?;
                done(self.find(name)?.agent()?.signal(process, signal.into()))
            }
            ("POST", ["", name, "resize"]) => {
                let ResizeBody { rows, columns, process } = parse_body(body)?;
                done(self.find(name)?.agent()?.resize(process, WindowSize { rows, columns }))
            }
            ("GET", ["", name, "files"]) => {
                let FileQuery { path, follow_link } = parse_query(query)?;
                let archive = self.find(name)?.agent()?.read_archive(&path, follow_link)?;
                let mut archive = BufReader::with_capacity(CHUNK_BYTES, archive);
                stream("application/x-tar", move |mut to| io::copy(&mut archive, &mut to).map(drop))
            }
            ("PUT", ["", name, "files"]) => {
                let FileQuery { path, .. } = parse_query(query)?;
                done(self.find(name)?.agent()?.write_archive(&path, body))
            }
            _ => Err(no_route()),
        }
    }

    fn find(&self, name: &str) -> Result<Vm, Fault> {
        let missing = || Fault(StatusCode::NOT_FOUND, format!("there is no VM named {name}"));
        self.registry.get(&name.parse().map_err(|_| missing())?)?.ok_or_else(missing)
    }

    fn list(&self, ListQuery { all }: ListQuery) -> Answer {
        let mut vms = self.registry.list()?;
        vms.retain(|vm| all || vm.state != State::Stopped);
        reply(StatusCode::OK, &json!({ "vms": vms }))
    }

    fn create(&self, json: &[u8]) -> Answer {
        CreateBody::parse(json)?;
        let name = launch((self.keeper)(), json).map_err(bad)?.into_name()?;
        reply(StatusCode::CREATED, &self.registry.find(&name)?.info()?)
    }
}

fn exec(vm: &Vm, request: ExecBody, mut input: BufReader<BodyReader>) -> Answer {
    let ExecBody { command, env, user, working_dir, terminal, interactive } = request;
    check_variables(&env).map_err(bad)?;
    if command.is_empty() {
        return Err(bad("`command` is empty"));
    }
    let terminal = terminal.map(Terminal::Pseudo);
    let spec = ProcessSpec {
        arguments: command,
        env,
        user,
        working_dir,
        terminal,
        has_input: interactive,
    };
    let process = Arc::new(vm.agent()?.exec(spec)?);
    if interactive {
        let process = process.clone();
        let feed = move || {
            let line_break = usize::from(input.fill_buf()?.starts_with(b"\n"));
            input.consume(line_break);
            process.feed(input)
        };
        thread::Builder::new().name("input".into()).spawn(feed).map_err(bad)?;
    }
    let abandoned = process.clone();
    let mut answer = stream("application/x-ndjson", move |to| report(&process, to))?;
    if let Either::Right(body) = answer.0.body_mut() {
        body.on_drop = Some(Box::new(move || abandoned.hang_up()));
    }
    Ok(answer)
}

fn report(process: &Process, mut to: &BodyWriter) -> io::Result<()> {
    let mut tell = |event: Value| to.write_all(format!("{event}\n").as_bytes());
    process.id().map(|id| tell(json!({ "process": id }))).transpose()?;
    let ended = process.wait(|stream, data| {
        let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        let _ = tell(json!({ name: BASE64_STANDARD.encode(data) }));
    });
    tell(match ended {
        Ok(ended) => json!({ "exit_status": ended.status, "error": ended.error }),
        Err(why) => json!({ "exit_status": null, "error": why.message }),
    })
}

fn read_all(body: impl Read) -> Result<Vec<u8>, Fault> {
    let mut json = Vec::new();
    match body.take(MAX_JSON_BYTES + 1).read_to_end(&mut json).map_err(bad)? as u64 {
        ..=MAX_JSON_BYTES => Ok(json),
        _ => Err(bad("the body is longer than 2 MiB")),
    }
}

/// No body counts as an empty object.
fn parse_body<T: DeserializeOwned>(body: impl Read) -> Result<T, Fault> {
    let json = read_all(body)?;
    serde_json::from_slice(if json.is_empty() { b"{}" } else { &json }).map_err(bad)
}

fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, Fault> {
    serde_urlencoded::from_str(query).map_err(|why| bad(format!("the query is wrong: {why}")))
}

fn respond(
    status: StatusCode,
    kind: &'static str,
    body: Either<Full<Bytes>, StreamedBody>,
) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn json_response(status: StatusCode, json: Vec<u8>) -> Response {
    respond(status, "application/json", Either::Left(json.into()))
}

fn reply(status: StatusCode, value: &impl Serialize) -> Answer {
    Ok((json_response(status, serde_json::to_vec(value).map_err(bad)?), None))
}

fn done(result: Result<(), Refusal>) -> Answer {
    result?;
    Ok((json_response(StatusCode::NO_CONTENT, Vec::new()), None))
}

fn stream(
    kind: &'static str,
    write: impl FnOnce(&BodyWriter) -> io::Result<()> + 'static,
) -> Answer {
    let (writer, body) = streamed();
    let rest = move || {
        let result = write(&writer);
        writer.finish(result);
    };
    Ok((respond(StatusCode::OK, kind, Either::Right(body)), Some(Box::new(rest))))
}

impl From<Fault> for Response {
    fn from(Fault(status, message): Fault) -> Self {
        json_response(status, json!({ "fault_message": message }).to_string().into())
    }
}

pub fn forbidden() -> Response {
    Fault(StatusCode::FORBIDDEN, "this API is only for the user who serves it".into()).into()
}

pub fn unanswered() -> Response {
    Fault(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping".into()).into()
}
