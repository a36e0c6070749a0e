"""The default engine's own tests, on Monty: those whose programs keep to its subset."""

# ruff: noqa: F401 (pytest collects the tests that are imported)

import functools
import sys

import pytest

from tests.codemode import harness
from tests.codemode.test_diagnostics import test_a_closing_assignment_is_named, test_slow_work_is_no_stall
from tests.codemode.test_language import (
    test_a_busy_program_still_hears_from_its_calls,
    test_a_fence_inside_a_string_is_left_alone,
    test_wrappings_run_and_keep_line_numbers,
)
from tests.codemode.test_limits import (
    test_a_wait_for_a_person_inside_a_program_stops_its_clock,
    test_an_inherited_deadline_counts_only_time_with_no_call_in_flight,
    test_the_call_limit_cannot_be_caught,
    test_waiting_is_not_computing,
    test_what_the_host_holds_of_a_programs_arguments_is_bounded,
)
from tests.codemode.test_values import (
    test_a_program_sees_whole_values_and_only_the_models_text_is_cut,
    test_calls_that_overflow_one_frame_are_all_made,
    test_images_of_nested_calls_attach_however_the_program_ends,
    test_results_arrive_as_plain_data,
)
from tests.codemode.test_workers import (
    test_an_idle_worker_is_released_and_the_model_is_told,
    test_programs_of_one_session_take_turns_on_its_state,
    test_programs_past_the_cap_wait_their_turn,
)
from trio_tools.codemode import CodeMode

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="Monty needs Python 3.11")


@pytest.fixture(autouse=True)
def on_monty(monkeypatch):
    monkeypatch.setattr(harness, "CodeMode", functools.partial(CodeMode, engine="monty"))


async def test_these_tests_do_run_on_monty():
    assert "Monty" in harness.value_of(await harness.run_once("import sys; sys.version"))
