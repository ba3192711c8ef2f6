# One case's test: prints the file RESULT, whose first line is "ok" or "fail". A file that is missing fails it too.
file(READ "${RESULT}" text)
string(FIND "${text}" "\n" end)
string(SUBSTRING "${text}" 0 ${end} verdict)
string(SUBSTRING "${text}" ${end} -1 text)
message("${text}")
if(NOT verdict STREQUAL "ok")
  message(FATAL_ERROR "The case did not pass.")
endif()
