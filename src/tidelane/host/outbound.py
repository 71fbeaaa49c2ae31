"""Calls to services that may lie beyond the site's proxy."""

import aiohttp


def session_for(url: str, timeout_s: float) -> aiohttp.ClientSession:
    """HTTPS obeys `HTTPS_PROXY` and `NO_PROXY`. Plain HTTP stays on the site, and goes direct."""
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(timeout_s), trust_env=url.lower().startswith("https:")
    )
