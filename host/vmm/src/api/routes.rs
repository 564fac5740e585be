//! Finds a request's operation. Nothing here waits.

use super::call::Operation;
use super::http::{Request, Response};
use super::operations::OPERATIONS;
use crate::error::Error;
use crate::main_loop::Handle;

/// `None` if the main thread is to answer, through `later`.
pub fn route(
    main_loop: &Handle,
    request: &Request,
    later: impl Fn(Response) + Send + Sync + 'static,
) -> Option<Response> {
    let Request { method, path, .. } = request;
    let found =
        OPERATIONS.iter().find_map(|operation| Some((operation, find_id(operation, request)?)));
    let Some((operation, id)) = found else {
        return Some(Error::new(format!("{method} {path} is not supported")).into());
    };
    operation.call(main_loop, request, id, later)
}

/// `None` if the request is for another operation. The ID is empty if the path has none.
fn find_id<'a>(operation: &Operation, request: &'a Request) -> Option<&'a str> {
    let (method, pattern) = operation.name.split_once(' ')?;
    let mut given = request.path.split('/').filter(|segment| !segment.is_empty());
    let mut id = "";
    for expected in pattern.split('/').filter(|segment| !segment.is_empty()) {
        match given.next()? {
            segment if expected.starts_with('{') => id = segment,
            segment if segment == expected => {}
            _ => return None,
        }
    }
    (method == request.method && given.next().is_none()).then_some(id)
}
