// Compiles a program as C++, with the twin of ptx.cuh, into a shared library in FOLDER. The "cubin" is its path.
// A misaligned access traps there, as it does on a GPU. So does a shift by 32 or more, on which the two would differ.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "runtime.h"

namespace {

enum Result { SUCCESS = 0, INVALID_PROGRAM = 4, INVALID_OPTION = 5, COMPILATION = 6 };
constexpr int TARGETS[] = {75, 80, 86, 89, 90};

struct Program {
    std::map<std::string, std::string> files;
    std::string library, log;
    bool machine_code = false;
};

// A line for each `KERNEL(threads) name(`, which lets the driver find the kernel.
std::string exports(const std::string& source) {
    std::string lines;
    for (size_t at = 0; (at = source.find("\nKERNEL(", at)) != std::string::npos;) {
        const size_t open = at + 8, close = source.find(')', open);
        at = source.find('(', close);
        lines +=
            "\nEXPORT(" + source.substr(close + 2, at - close - 2) + ", " + source.substr(open, close - open) + ")";
    }
    return lines + "\n";
}

Result size_of(const std::string& text, size_t* size) { return *size = text.size() + 1, SUCCESS; }
Result copy_of(const std::string& text, char* out) { return strcpy(out, text.c_str()), SUCCESS; }

}  // namespace

extern "C" {

Result nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 0, SUCCESS; }
Result nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(TARGETS), SUCCESS; }
Result nvrtcGetSupportedArchs(int* targets) { return memcpy(targets, TARGETS, sizeof TARGETS), SUCCESS; }

Result nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers,
                          const char** names) {
    *program = new Program;
    for (int i = 0; i < count; i++) (*program)->files[names[i]] = headers[i];
    (*program)->files.erase("ptx.cuh");
    (*program)->files["main.cpp"] = source + exports(source);
    return SUCCESS;
}

Result nvrtcCompileProgram(Program* program, int count, const char** options) {
    std::string flags, all;
    for (int i = 0; i < count; i++) {
        const std::string option = options[i];
        if (option.rfind("--gpu-architecture=", 0) == 0) {
            program->machine_code = option.find("=sm_") != std::string::npos;
            if (!std::count(TARGETS, std::end(TARGETS), stoi(option.substr(option.find('_') + 1))))
                return INVALID_OPTION;
        } else if (option.rfind("-D", 0) == 0 || option == "--std=c++17") {
            flags += " " + option;
        } else {
            return INVALID_OPTION;
        }
    }
    trace("compiled");
    for (auto& [name, text] : program->files) all += text;
    const std::string folder = FOLDER "/modules/" + std::to_string(std::hash<std::string>()(flags + all));
    std::filesystem::create_directories(folder);
    program->library = folder + "/module.so";

    // Tests run side by side, and share what any of them has compiled.
    const int lock = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
    flock(lock, LOCK_EX);
    if (!std::filesystem::exists(program->library)) {
        for (auto& [name, text] : program->files) std::ofstream(folder + "/" + name) << text;
        const std::string command = "cd '" + folder + "' && c++" + flags +
                                    " -O1 -shared -fPIC -fno-plt -fno-strict-aliasing -fno-builtin -fvisibility=hidden"
                                    " -fsanitize=alignment,shift-exponent -fsanitize-undefined-trap-on-error"
                                    " -Wno-narrowing -I'" SOURCES
                                    "' main.cpp '" FOLDER "/libcuda.so' -o new.so 2> log && mv new.so module.so";
        if (system(command.c_str()) != 0)
            program->log = (std::stringstream() << std::ifstream(folder + "/log").rdbuf()).str();
    }
    close(lock);
    return std::filesystem::exists(program->library) ? SUCCESS : COMPILATION;
}

Result nvrtcGetProgramLogSize(Program* program, size_t* size) { return size_of(program->log, size); }
Result nvrtcGetProgramLog(Program* program, char* log) { return copy_of(program->log, log); }
Result nvrtcGetPTXSize(Program* program, size_t* size) { return size_of(program->library, size); }
Result nvrtcGetPTX(Program* program, char* ptx) { return copy_of(program->library, ptx); }

// There is no cubin for a virtual architecture.
Result nvrtcGetCUBINSize(Program* program, size_t* size) {
    return program->machine_code ? size_of(program->library, size) : INVALID_PROGRAM;
}

Result nvrtcGetCUBIN(Program* program, char* cubin) { return copy_of(program->library, cubin); }
Result nvrtcDestroyProgram(Program** program) { return delete *program, *program = nullptr, SUCCESS; }
}
