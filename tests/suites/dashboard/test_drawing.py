"""What pages make of answers that a small live cluster does not give."""

import pytest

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
