"""JUnit XML."""

from xml.etree.ElementTree import fromstring

from msgspec.structs import replace

from tests.report.records import failing, model, passing, run_of
from tests.runs.samples import CBRT, TICKET, net
from ttchop.records.options import KnownFailure
from ttchop.report.junit import junit_xml
from ttchop.runs.known import match_known


def outcomes(*models):
    """The counts of the whole file, and each case that is no plain pass."""
    root = fromstring(junit_xml(run_of(*models)))
    counts = [int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    cases = [(case.get("name"), case[0]) for case in root.iter("testcase")]
    return counts, {name: (one.tag, one.get("message")) for name, one in cases if one.tag != "system-out"}


def test_a_failure_counts_once_at_the_module_that_owns_it():
    assert outcomes(failing()) == (
        [7, 1, 0, 3],
        {
            "full_model": ("skipped", "blocked by block.suspect"),
            "block": ("skipped", "blocked by block.suspect"),
            "block.suspect": ("failure", "stablehlo.cbrt: failed to legalize operation 'stablehlo.cbrt'"),
            "spare": ("skipped", "never called"),
        },
    )


def test_known_failures_are_skipped_with_their_ticket():
    entries = [KnownFailure(ticket=TICKET, kind="unsupported", op="cbrt")]
    counts, cases = outcomes(model(failing(), known=match_known(failing(), entries)))
    assert (counts[1], cases["block.suspect"]) == (0, ("skipped", f"known failure: {TICKET}"))
    _, cases = outcomes(model(passing(), known=match_known(passing(), entries)))
    assert cases == {
        "(known failure) unsupported cbrt": ("skipped", f"{TICKET} now passes: take it off the list")
    }
    # The mock cannot show that the numbers of this op are right, so the entry is not called out.
    without_kind = [KnownFailure(ticket=TICKET, op="abs")]
    assert outcomes(model(passing(), known=match_known(passing(), without_kind)))[1] == {}


def test_a_broken_model_is_an_error_and_one_that_was_not_reached_is_no_pass():
    broken, late = model(None, "a", error="no file", exit_code=2), model(None, "b", error="no time")
    assert outcomes(broken, late, model(passing(complete=False), "c"))[0] == [5, 0, 3, 0]


def test_any_text_gives_well_formed_xml():
    message = '<a b="&"> ]]> \x00\x1b[31m\uffff'
    _, cases = outcomes(net({"<m>": ("M", replace(CBRT, message=message, trace=message))}))
    assert cases["<m>"] == ("failure", 'stablehlo.cbrt: <a b="&"> ]]> \ufffd\ufffd')
