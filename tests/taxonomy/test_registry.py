import logging

import pytest

from agentloop import ErrorRegistry, FixableError, Severity, TransientError, UnfixableError
from tests.taxonomy.shapes import caused, http, raised, refused, shaped

FIXABLE, TRANSIENT, UNFIXABLE = Severity.FIXABLE, Severity.TRANSIENT, Severity.UNFIXABLE


class Offline(Exception):
    pass


class ControllerOffline(Offline):
    pass


@pytest.fixture
def errors():
    return ErrorRegistry()


@pytest.mark.parametrize("match", [Offline, "Offline", "ControllerOffline"])
def test_a_class_or_its_name_matches_subclasses_too(errors, match):
    errors.register(match, UNFIXABLE)
    verdict = errors.classify(ControllerOffline())
    assert verdict.severity is UNFIXABLE
    assert "Offline is registered as unfixable" in verdict.rule


@pytest.mark.parametrize(
    ("name", "matches"),
    [("pay.Odd", True), ("pay._errors.Odd", True), ("pa.Odd", False), ("_errors.Odd", False)],
)
def test_a_dotted_name_is_the_module_or_a_package_above_it(errors, name, matches):
    errors.register(name, UNFIXABLE)
    assert errors.classify(shaped("pay._errors.Odd")).recognised is matches


def test_a_tools_rule_beats_a_subclass_which_beats_a_later_rule(errors):
    errors.register(Offline, FIXABLE, tool="mouse")
    errors.register(ControllerOffline, FIXABLE)
    errors.register(ControllerOffline, TRANSIENT)
    errors.register(Offline, UNFIXABLE)
    assert errors.classify(ControllerOffline(), tool="mouse").severity is FIXABLE
    assert errors.classify(ControllerOffline(), tool="keys").severity is TRANSIENT
    assert errors.classify(Offline()).severity is UNFIXABLE


def test_the_outermost_match_wins_and_any_match_beats_the_built_in_rules(errors):
    errors.register(Offline, UNFIXABLE)
    assert errors.classify(caused(FixableError(), Offline())).severity is FIXABLE
    assert errors.classify(caused(http(404), Offline())).severity is UNFIXABLE


@pytest.mark.parametrize(
    "wrapper",
    [
        RuntimeError(Offline()),
        shaped("orm.StatementError", orig=Offline()),
        shaped("urllib.error.URLError", reason=Offline()),
        shaped("botocore.HTTPClientError", kwargs={"error": Offline()}),
        shaped("tenacity.RetryError", last_attempt=shaped("Future", _exception=Offline())),
    ],
)
def test_rules_look_through_wrappers_that_hold_their_error(errors, wrapper):
    errors.register(Offline, UNFIXABLE)
    assert errors.classify(wrapper).severity is UNFIXABLE


def test_an_error_left_in_the_context_by_a_tool_never_decides(errors):
    class OwnError(Exception):
        pass

    def tool():
        try:
            raise caused(Offline(), http(401))
        except Offline:
            raise OwnError  # noqa: B904

    errors.register(Offline, UNFIXABLE)
    assert not errors.classify(raised(tool)).recognised


def test_a_condition_narrows_a_rule_and_one_that_raises_is_logged(errors, caplog):
    errors.register(Offline, UNFIXABLE, when=lambda e: e.args[0] == 7)
    assert errors.classify(Offline(7)).severity is UNFIXABLE
    assert errors.classify(Offline(8)).severity is FIXABLE
    with caplog.at_level(logging.WARNING):
        assert errors.classify(Offline()).severity is FIXABLE
    assert "error_rule_failed" in caplog.text


@pytest.mark.parametrize(
    ("message", "shown"), [("Away", "Away"), (lambda e: e.args[0], "7"), (lambda e: 1 / 0, None)]
)
def test_a_message_replaces_what_the_model_is_shown(errors, message, shown):
    errors.register(Offline, UNFIXABLE, message=message)
    verdict = errors.classify(Offline(7))
    assert (verdict.severity, verdict.message) == (UNFIXABLE, shown)


def test_the_markers_state_their_own_severity_even_without_defaults():
    class Busy(TransientError):
        retry_after = 9

    errors = ErrorRegistry(defaults=False, unknown=UNFIXABLE)
    assert errors.classify(FixableError()).severity is FIXABLE
    assert errors.classify(UnfixableError()).recognised
    assert errors.classify(TransientError(retry_after=0)).retry_after == 0
    assert errors.classify(Busy()).retry_after == 9
    assert errors.classify(ValueError()).severity is UNFIXABLE


def test_a_registered_transient_error_keeps_the_services_wait(errors):
    errors.register("HTTPStatusError", TRANSIENT)
    assert errors.classify(http(409, headers={"Retry-After": "4"})).retry_after == 4


def test_the_most_severe_member_of_a_group_decides(errors):
    inner = ExceptionGroup("", [http(503), http(401)])
    verdict = errors.classify(caused(RuntimeError(), ExceptionGroup("", [ValueError(), inner])))
    assert (verdict.severity, verdict.outcome_unknown) == (UNFIXABLE, True)


def test_a_bug_among_fixable_members_stays_unrecognised(errors):
    assert not errors.classify(ExceptionGroup("", [ValueError(), AttributeError()])).recognised


def test_members_with_one_cause_each_get_its_rule(errors):
    errors.register("ConnectError", FIXABLE)
    cause = refused()
    group = ExceptionGroup("", [caused(RuntimeError(), cause) for _ in range(2)])
    assert errors.classify(group).severity is FIXABLE


def test_a_recorded_type_is_looked_up_among_unconditional_rules(errors):
    errors.register("shop.Offline", UNFIXABLE)
    errors.register(Offline, TRANSIENT, tool="mouse")
    errors.register(KeyError, UNFIXABLE, when=bool)
    assert errors._severity_by_name("Offline", "keys") is UNFIXABLE
    assert errors._severity_by_name("Offline", "mouse") is TRANSIENT
    assert errors._severity_by_name("KeyError", "keys") is None


def test_an_agents_short_form_changes_no_shared_registry(errors):
    view = errors._with_unfixable((Offline,))
    errors.register(KeyError, TRANSIENT)
    assert view.classify(Offline()).severity is UNFIXABLE
    assert view.classify(KeyError()).severity is TRANSIENT
    assert errors.classify(Offline()).severity is FIXABLE


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda e: e.register(Offline(), UNFIXABLE), "Pass the class itself"),
        (lambda e: e.register("is offline", UNFIXABLE), "not a class name"),
        (lambda e: e.register(Offline, "fatal"), "not a severity"),
        (lambda e: e.register(Offline, UNFIXABLE, when=True), "when is a function"),
        (lambda e: e.register(Offline, UNFIXABLE, tool=print), "tool's name"),
        (lambda e: e.register(Offline, UNFIXABLE, message=7), "message is a string"),
        (lambda e: ErrorRegistry(tries=0), "1 or more"),
        (lambda e: ErrorRegistry(backoff=float("nan")), "0 or more"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(errors, call, said):
    with pytest.raises((TypeError, ValueError), match=said):
        call(errors)
