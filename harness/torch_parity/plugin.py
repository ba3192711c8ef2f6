"""The pytest plugin. pytest loads this in every run, so it imports nothing more until cases are asked for."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("parity", "parity with torch.nn")
    group.addoption("--parity", action="append", default=[], metavar="DIR", help="one test for each case below DIR")
    group.addoption("--parity-set", action="append", default=[], metavar="KEY=VALUE", help="override parity.toml")
    group.addoption("--parity-html", metavar="FILE", help="write a self-contained report of the cases")
    group.addoption("--parity-maps", action="store_true", help="put attention maps of passing cases in the report too")
    group.addoption("--parity-no-diagnose", action="store_true", help="do not search for the cause of a failure")
    group.addoption("--parity-references", metavar="FILE", help="the Python file that defines what `reference` names")
    parser.addini("parity_references", "the file for --parity-references", type="paths", default=[])
    parser.addini("parity_dirs", "folders of cases to check when --parity is not given", type="paths", default=[])


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity: a case that is checked against torch.nn")
    by_id = any("::" in arg and (config.invocation_params.dir / arg.partition("::")[0]).is_dir() for arg in config.args)
    if config.option.parity or config.getini("parity_dirs") or config.option.parity_html or by_id:
        from .pytest_plugin.collection import CasesPlugin

        config.pluginmanager.register(CasesPlugin(config), "parity-cases")
