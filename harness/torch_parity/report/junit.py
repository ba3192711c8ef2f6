"""Results as JUnit XML."""

import os
from xml.etree import ElementTree

from .. import atomic
from ..errors import CaseError
from ..results.cases import Result, format_result, properties
from ..results.text import printable


def check_destination(path: str) -> None:
    """Only an earlier report is ever overwritten."""
    if os.path.isdir(path):
        raise CaseError(f"{path} is a folder. Name a file for --junit.")
    if os.path.isfile(path) and os.path.getsize(path):
        with open(path, "rb") as file:
            if b"<testsuite" not in file.read(1024):
                raise CaseError(f"{path} exists, and is no JUnit file. Choose another name for --junit.")


def write_junit(path: str, results: list[Result]) -> None:
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="parity", tests=str(len(results)))
    counts = dict.fromkeys(["failure", "error", "skipped"], 0)
    for result in results:
        case = ElementTree.SubElement(suite, "testcase", classname="parity", name=_text(result.path))
        listed = ElementTree.SubElement(case, "properties")
        for name, value in properties(result):
            ElementTree.SubElement(listed, "property", name=_text(name), value=_text(str(value)))
        if not result:
            tag = "skipped" if result.known_failure else "failure" if result.status == "fail" else "error"
            counts[tag] += 1
            element = ElementTree.SubElement(case, tag, message=_text(result.known_failure or result.message))
            element.text = _text(format_result(result))
    suite.attrib |= {
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
    }
    with atomic.writing(path) as file:
        ElementTree.ElementTree(suites).write(file, "utf-8", xml_declaration=True)


def _text(text: str) -> str:
    return printable(text).replace("\ufffe", "?").replace("\uffff", "?")  # which XML cannot hold
