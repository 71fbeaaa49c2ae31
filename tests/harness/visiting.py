"""Getting about the dashboard in a browser's tab."""

MARKUP = "<img src=x onerror=console.error(1)><b>bold</b>"


def visit(page, live, place="", token=None):
    page.goto(f"{live.access['url']}/#token={token or live.access['token']}")
    page.get_by_role("heading", name="Overview").wait_for()
    go(page, live, place)


def go(page, live, place):
    page.goto(f"{live.access['url']}/#/{place}")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)
