// Gap: the nvFuser wheel is built for torch 2.10 and imports one symbol that torch 2.11 dropped,
// c10::MessageLogger(const char*, int, int, bool). nvFuser reaches it only from a failed check.
//
// The class grew in 2.11, so the new constructor would overrun the object on the caller's stack.
// This one constructs nothing and reports the failed check.
#include <stdexcept>
#include <string>

extern "C" void old_message_logger(void*, const char* file, int line, int, bool) asm(
    "_ZN3c1013MessageLoggerC1EPKciib");

void old_message_logger(void*, const char* file, int line, int, bool) {
  throw std::runtime_error("nvFuser check failed at " + std::string(file) + ":" + std::to_string(line));
}
