//! The queries of the blocking `Limiter`, which inherits them. Without Redis, a method written in Python
//! would take as long to call as the check does.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rediswall::Error;
use rediswall::bindings::Query;

use crate::answer::exception;
use crate::{Any, Core, Maybe};

#[pyclass(frozen, subclass, module = "rediswall._native")]
pub struct BlockingQueries(OnceLock<Py<Core>>);

impl BlockingQueries {
    #[inline(always)]
    fn ask(&self, query: Query, id: Any<'_>, tier: Maybe<'_>, cost: Maybe<'_>) -> PyResult<Py<PyAny>> {
        let core = self.0.get().ok_or_else(|| exception(id.py(), &Error::Closed))?;
        core.get().ask(query, id, tier, cost, None)
    }
}

#[pymethods]
impl BlockingQueries {
    #[new]
    #[pyo3(signature = (*_args, **_options), text_signature = "(*args, **options)")]
    fn new(_args: Any<'_>, _options: Option<Any<'_>>) -> Self {
        Self(OnceLock::new())
    }

    fn _attach(&self, core: Py<Core>) {
        self.0.get_or_init(|| core);
    }

    /// Spends the cost if it fits. A denial is a result, not an exception.
    #[pyo3(signature = (identifier, *, tier=None, cost=None), text_signature = "($self, identifier, *, tier=None, cost=1)")]
    fn check(&self, identifier: Any<'_>, tier: Maybe<'_>, cost: Maybe<'_>) -> PyResult<Py<PyAny>> {
        self.ask(Query::Check, identifier, tier, cost)
    }

    /// Says what a check would find, and spends nothing.
    #[pyo3(signature = (identifier, *, tier=None, cost=None), text_signature = "($self, identifier, *, tier=None, cost=1)")]
    fn peek(&self, identifier: Any<'_>, tier: Maybe<'_>, cost: Maybe<'_>) -> PyResult<Py<PyAny>> {
        self.ask(Query::Peek, identifier, tier, cost)
    }

    /// Records the cost whether it fits or not. The result says whether it did.
    #[pyo3(signature = (identifier, *, tier=None, cost=None), text_signature = "($self, identifier, *, tier=None, cost=1)")]
    fn charge(&self, identifier: Any<'_>, tier: Maybe<'_>, cost: Maybe<'_>) -> PyResult<Py<PyAny>> {
        self.ask(Query::Charge, identifier, tier, cost)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.0.get())
    }
}
