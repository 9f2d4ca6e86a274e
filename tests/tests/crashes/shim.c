/* Preloaded into weir, this kills it or fails its syncs at a chosen change to files whose path fits FAULT_PATH.
 *
 *   FAULT=kill    SIGKILL at point number FAULT_AT. Each sync, rename, link and unlink has one before and one after.
 *   FAULT=cut     SIGKILL in place of sync number FAULT_AT, losing most of what it was for, as in a power cut.
 *   FAULT=fail    EIO from sync number FAULT_AT, and from no other.
 *   FAULT=break   EIO from that sync and from every later one.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

/* Counts a point, and says how far past the chosen one it is. Negative if it does not count. */
static long past(const char *fault, const char *path) {
    static atomic_long points;
    if (strcmp(getenv("FAULT"), fault) || fnmatch(getenv("FAULT_PATH"), path, 0)) return -1;
    return points++ - atol(getenv("FAULT_AT"));
}

static int may_kill(const char *path, int result) {
    int error = errno;
    if (past("kill", path) == 0) kill(getpid(), SIGKILL);
    errno = error;
    return result;
}

/* For a file that grows at its end, and whose writers wait for each sync. */
static void may_cut(int file, const char *path) {
    static ino_t known;
    static off_t synced;
    struct stat status;
    off_t end = lseek(file, 0, SEEK_CUR);
    if (fnmatch(getenv("FAULT_PATH"), path, 0) || end <= 0 || fstat(file, &status)) return;
    if (past("cut", path) >= 0 && status.st_ino == known && end > synced) {
        if (ftruncate(file, synced + (end - synced) / 3)) abort();
        kill(getpid(), SIGKILL);
    }
    known = status.st_ino;
    synced = end;
}

static int sync_with(int (*real)(int), int file) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0) return real(file);
    if (past("fail", path) == 0 || past("break", path) >= 0) {
        errno = EIO;
        return -1;
    }
    may_cut(file, path);
    may_kill(path, 0);
    return may_kill(path, real(file));
}

int fsync(int file) { return sync_with(REAL(fsync), file); }

int fdatasync(int file) { return sync_with(REAL(fdatasync), file); }

int rename(const char *from, const char *to) {
    may_kill(to, 0);
    return may_kill(to, REAL(rename)(from, to));
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    may_kill(to, 0);
    return may_kill(to, REAL(linkat)(from_folder, from, to_folder, to, flags));
}

int unlink(const char *path) {
    may_kill(path, 0);
    return may_kill(path, REAL(unlink)(path));
}
