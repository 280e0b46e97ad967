"""The tab and the report in Firefox, which Playwright can drive only in a build of its own."""

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.stage import PATIENCE_SECONDS, SETTLED
from tests.support.programs import program
from tests.support.showcase import USUAL_PAGES
from tests.support.tab import colourful_share
from trl_lens.cli import app

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox", "firefox-esr")
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        driver.set_window_size(1280, 1000)
        driver.implicitly_wait(PATIENCE_SECONDS)
        yield driver


@pytest.mark.parametrize("where", ["tab", "report"])
def test_every_view_is_drawn_and_back_returns(firefox, where, server, logdir, tmp_path):
    def find(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def until(script):
        WebDriverWait(firefox, PATIENCE_SECONDS, 0.1).until(
            lambda _: firefox.execute_script(script)
        )

    def shows(title):
        until(f"return document.querySelector('nav [aria-current]')?.textContent === '{title}'")
        until(f"return !!({SETTLED})()")

    if where == "tab":
        firefox.get(f"{server.url}#trl_lens&lens.run=showcase")
        until("return !!document.querySelector('iframe[src*=trl_lens]')")
        firefox.switch_to.frame(find("iframe[src*=trl_lens]"))
    else:
        app(["report", str(logdir), "--output", str(tmp_path / "r.html")], standalone_mode=False)
        firefox.get(f"{(tmp_path / 'r.html').as_uri()}#lens.run=showcase")
    shows("Overview")
    assert colourful_share(find(".card.tall .plot").screenshot_as_png) > 0.1
    for page in USUAL_PAGES:
        firefox.find_element(By.XPATH, f"//nav//button[text()='{page.title}']").click()
        shows(page.title)
        assert find(".card .main-svg").is_displayed()
        assert firefox.execute_script("return document.body.scrollWidth <= innerWidth")
    firefox.execute_script("top.history.back()")
    shows(USUAL_PAGES[-2].title)
