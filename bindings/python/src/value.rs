//! Python values, as the core's [`Input`].

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};
use rediswall::Error;
use rediswall::bindings::{Casing, Id, Input, Shape, Shared, Text};

pub struct Value<'py>(pub Bound<'py, PyAny>);

impl Value<'_> {
    #[inline(always)]
    pub fn id(&self) -> Result<Id, Error> {
        match self.0.cast_exact::<PyString>().map(|text| text.to_str()) {
            Ok(Ok(text)) => Shared::text_id(text.as_bytes()),
            _ => Shared::id(&self.shape()),
        }
    }

    fn read(&self) -> PyResult<Shape> {
        let value = &self.0;
        Ok(if value.is_none() {
            Shape::Missing
        } else if let Ok(text) = value.cast::<PyString>() {
            match text.to_str() {
                Ok(text) => Shape::Text(Text::from_slice(text.as_bytes())),
                Err(_) => Self(text.call_method1("encode", ("utf-8", "surrogatepass"))?).read()?,
            }
        } else if let Ok(flag) = value.cast::<PyBool>() {
            Shape::Bool(flag.is_true())
        } else if value.is_instance_of::<PyInt>() {
            match value.extract::<i64>() {
                Ok(small) if small.unsigned_abs() < 1 << 53 => Shape::Number(small as f64),
                _ => Shape::Integer(value.str()?.to_string()),
            }
        } else if let Ok(number) = value.cast::<PyFloat>() {
            Shape::Number(number.value())
        } else if let Ok(bytes) = value.cast::<PyBytes>() {
            Shape::Text(Text::from_slice(bytes.as_bytes()))
        } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            Shape::List
        } else if value.is_callable() {
            Shape::Function
        } else {
            Shape::Object
        })
    }
}

impl Input for Value<'_> {
    const CASING: Casing = Casing::Snake;

    #[inline]
    fn shape(&self) -> Shape {
        self.read().unwrap_or(Shape::Other("a value that cannot be read"))
    }

    fn field(&self, name: &str) -> Option<Self> {
        match self.0.cast::<PyMapping>() {
            Ok(mapping) => mapping.contains(name).ok()?.then(|| mapping.get_item(name).ok())?,
            Err(_) => self.0.getattr(name).ok(),
        }
        .map(Self)
    }

    fn keys(&self) -> Vec<String> {
        let fields = if self.0.is_instance_of::<PyMapping>() {
            Ok(self.0.clone())
        } else {
            self.0.getattr("__dict__")
        };
        let keys = fields.map(|fields| Self(fields).items()).unwrap_or_default();
        let text = |key: &Self| key.0.extract().unwrap_or_else(|_| key.0.to_string());
        keys.iter().map(text).collect()
    }

    fn items(&self) -> Vec<Self> {
        self.0.try_iter().into_iter().flatten().map_while(Result::ok).map(Self).collect()
    }
}
