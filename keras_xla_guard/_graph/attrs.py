"""Op attributes, between Python values and TensorFlow's protocol buffers."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import tf_internals

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type", "shape": "shape"}


def encode(kind: str, value: Any) -> Any:
    """`kind` is a type from an op's definition, such as "int" or "list(type)"."""
    if kind == "tensor":
        return tf_internals.attr_value(tensor=value)
    if kind == "func":
        return tf_internals.attr_value(func={"name": value})
    if kind == "list(func)":
        return tf_internals.attr_value(list={"func": [{"name": name} for name in value]})
    if kind.startswith("list("):
        item = kind[5:-1]
        return tf_internals.attr_value(list={_FIELDS[item]: [_item(item, v) for v in value]})
    return tf_internals.attr_value(**{_FIELDS[kind]: _item(kind, value)})


def _item(kind: str, value: Any) -> Any:
    if kind == "type":
        return tf.as_dtype(value).as_datatype_enum
    if kind == "shape":
        return tf.TensorShape(value).as_proto()
    return value.encode() if isinstance(value, str) else value


def decode(attr: Any) -> Any:
    field = attr.WhichOneof("value")
    if field == "list":
        lists = attr.list.ListFields()
        return [_plain(lists[0][0].name, item) for item in lists[0][1]] if lists else []
    return _plain(field, getattr(attr, field)) if field else []


def _plain(field: str, value: Any) -> Any:
    if field == "type":
        return tf.as_dtype(value)
    if field == "shape":
        return tf.TensorShape(value)
    if field == "s":
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    return value
