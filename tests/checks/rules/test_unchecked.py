import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import create_vprim
from jax.extend.core import Primitive

import jaxguard as jg
from tests.checks.helpers import f32, findings, pair

KIND = "unchecked"

strange_p = Primitive("strange")
strange_p.def_abstract_eval(lambda x: x)


@pair(KIND, severity="note", message="the rules do not know the primitive `strange`")
def test_an_unknown_primitive(bug):
    return (lambda x: (strange_p.bind if bug else jnp.sin)(x)), f32(4)  # here


@pair(KIND, severity="note")
def test_a_callback_whose_result_is_used(bug):
    def fn(x):
        ordered = jax.pure_callback(np.sort, x, x)  # here
        jax.debug.callback(print, x)
        return ordered if bug else x

    return fn, f32(4)


def test_a_runtime_assertion_hides_nothing():
    def checked(x):
        return eqx.error_if(x, x < 0, "negative")

    assert findings(checked, f32()) == findings(jax.vmap(checked), f32(4)) == []


def test_a_rule_whose_searches_grow_too_long_says_so(monkeypatch):
    monkeypatch.setattr("jaxguard.checks._registry._LEAST_STEPS", 0)
    monkeypatch.setattr("jaxguard.checks._registry._STEPS_FOR_EACH", 0)
    report = jg.check(lambda a, b: jnp.mean(a - b), f32(4, 1), f32(4))
    assert "the rule outer_broadcast could not finish: its searches grew too long" in str(report)


def test_a_primitive_of_equinox_goes_by_its_own_name_under_vmaps():
    wrapped = create_vprim("wrapped", lambda x: [x], lambda x: [x], None, None)
    (note,) = findings(jax.vmap(jax.vmap(wrapped.bind)), f32(2, 3))
    assert note.message == "the rules do not know the primitive `wrapped`"
