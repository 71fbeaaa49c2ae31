from tidelane.model.protocol import Usage, UsageRow
from tidelane.model.units import HOUR, NEVER
from tidelane.store.token_usage import add_usage, usage_between


def add(database, source, sequence, service="ada/chat", period_ns=0):
    row = UsageRow(period_ns, "ada", "acme", service, "big", 1, 10, 3)
    return add_usage(database, Usage(source, sequence, (row,)), {"ada/chat": "lab"})


def test_a_report_that_comes_twice_counts_once(database):
    stored = [add(database, *report) for report in [("a", 1), ("a", 1), ("a", 2), ("b", 1)]]

    assert stored == [True, False, True, True]
    [line] = usage_between(database, 0, NEVER, ["key"])
    assert (line.key, line.requests, line.input_tokens, line.output_tokens) == ("acme", 3, 30, 9)


def test_a_statement_has_the_services_of_its_period_user_and_queue(database):
    add(database, "a", 1)
    add(database, "a", 2, "adam/chat", HOUR)

    def services(start_ns, **chosen):
        lines = usage_between(database, start_ns, NEVER, ["service"], **chosen)
        return [line.service for line in lines]

    assert services(HOUR) == ["adam/chat"]
    assert services(0, owner="ada") == services(0, queues={"lab"}) == ["ada/chat"]
