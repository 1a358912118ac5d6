//! One response of a source, as rows. Anything short of an answer with rows in it is an error.

use noetl_connect::Chunk;
use noetl_core::{Error, Result};
use noetl_format::json::Document;
use noetl_options::Path;
use reqwest::StatusCode;

use crate::{options::HttpSource, refusal, request::Request, transport::Response};

pub(crate) struct Page {
    pub response: Response,
    pub document: Document,
    pub chunk: Chunk,
    pub rows: usize,
}

impl Page {
    /// `None` if the server says that there is nothing. `position` is that of its first row.
    pub(crate) fn read(
        tool: &HttpSource,
        request: &Request,
        response: Response,
        (name, position): (&str, i64),
    ) -> Result<Option<Self>> {
        let answered = format!("the server answered {}", response.status);
        match response.status {
            StatusCode::NO_CONTENT => return Ok(None),
            StatusCode::ACCEPTED => {
                return Err(Error::unavailable(answered + ", so the rows are not ready"));
            }
            StatusCode::PARTIAL_CONTENT if tool.paginate.is_none() => {
                return Err(Error::failed(answered + ", so there are more rows; add `paginate`"));
            }
            _ => {}
        }
        let (document, path) =
            (Document::parse(response.body.clone())?, tool.rows.clone().unwrap_or_default());
        let found = document.rows(&path, name, position);
        let rows = found.as_ref().ok().and_then(Option::as_ref).map_or(&[][..], |own| &own.0.data);
        match &tool.request.error {
            Some(path) => refusal::check_path(request, &document, path)?,
            None if rows != document.text() => refusal::check_envelope(request, &document, rows)?,
            None if refusal::is_only_envelope(&document) => {
                refusal::check_envelope(request, &document, &[])?
            }
            None => {}
        }
        let (chunk, rows) = found?.ok_or_else(|| missing(&document, "rows", &path))?;
        Ok(Some(Self { response, document, chunk, rows }))
    }
}

pub(crate) fn missing(document: &Document, key: &str, path: &Path) -> Error {
    let mut keys = document.keys_beside(path);
    keys.truncate(20);
    let hint = if keys.is_empty() {
        String::new()
    } else {
        format!("; there it has `{}`", keys.join("`, `"))
    };
    Error::failed(format!("the response has no `{path}`, which `{key}` names{hint}"))
}
