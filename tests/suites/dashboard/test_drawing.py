"""What pages make of answers that a small live cluster does not give."""

import pytest

from harness.live import until

expect = pytest.importorskip("playwright.sync_api").expect


def open_map(page, box, state, gpus):
    """With enough such nodes to be drawn as a large fleet."""
    nodes = [[f"n{number}", "", "", "", "H100", state, gpus] for number in range(65)]
    page.route("**/dashboard/map", lambda asked: asked.fulfill(json={"nodes": nodes, "pools": []}))
    page.goto(f"{box.access['url']}/#token={box.access['token']}")
    page.get_by_role("link", name="Fleet").click()
    expect(page.locator(".unit")).to_have_count(65)


def colours_of_the_first_node(page, count):
    return page.locator(".units svg").first.evaluate(
        """(svg, count) => Array.from({ length: count }, (_, index) => {
            const middle = new DOMPoint((index + 0.5) / count, 0.5);
            return [...svg.children].find((path) => path.isPointInFill(middle))?.classList[0];
        })""",
        count,
    )


@pytest.mark.parametrize("count", [2, 16, 56])
def test_the_map_draws_every_card_or_mig_slice_of_a_node(page, box, count):
    open_map(page, box, "ready", "ts" * (count // 2))

    assert colours_of_the_first_node(page, count) == ["training", "serving"] * (count // 2)


def test_a_silent_node_without_gpus_is_down_on_the_map(page, box):
    open_map(page, box, "silent", "")

    assert colours_of_the_first_node(page, 1) == ["down"]


def test_a_late_answer_does_not_bring_back_the_user_who_was_signed_in_before(page, box):
    held = []
    page.route("**/api/v1/whoami", lambda asked: asked.continue_() if held else held.append(asked))
    page.goto(f"{box.access['url']}/#token={box.token('ada')}")
    until(lambda: page.title() and held)  # Routes are only served during a call to the browser.
    page.goto(f"{box.access['url']}/#token={box.token('bob', 'viewer')}")
    expect(page.get_by_text("bob · viewer")).to_be_visible()

    with page.expect_request_finished(lambda asked: asked.url.endswith("whoami")):
        held[0].fulfill(json={"user": "ada", "role": "member"})
    page.get_by_role("link", name="Queues").click()

    expect(page.get_by_role("heading", name="Queues")).to_be_visible()
    assert page.get_by_text("bob · viewer").is_visible()
