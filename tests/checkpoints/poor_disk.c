// Preloaded, it makes a file system that has no locks and no hard links, and cannot rename folders.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/stat.h>

static int fail(int code) {
  errno = code;
  return -1;
}

int flock(int descriptor, int operation) { return fail(524); }
int link(const char* from, const char* to) { return fail(ENOSYS); }
int linkat(int a, const char* from, int b, const char* to, int flags) { return fail(ENOSYS); }

int rename(const char* from, const char* to) {
  struct stat status;
  if (stat(from, &status) == 0 && S_ISDIR(status.st_mode)) return fail(EMFILE);  // As gcsfuse does.
  return ((int (*)(const char*, const char*))dlsym(RTLD_NEXT, "rename"))(from, to);
}

#define WITHOUT_LOCKS(name)                                                        \
  int name(int descriptor, int command, ...) {                                     \
    va_list rest;                                                                  \
    va_start(rest, command);                                                       \
    void* argument = va_arg(rest, void*);                                          \
    va_end(rest);                                                                  \
    if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK ||     \
        command == F_OFD_SETLKW)                                                   \
      return fail(524);                                                            \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(descriptor, command, argument); \
  }
WITHOUT_LOCKS(fcntl)
WITHOUT_LOCKS(fcntl64)
