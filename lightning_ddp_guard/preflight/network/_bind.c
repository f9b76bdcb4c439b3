/* Keeps the listeners of gloo and NCCL inside a range of ports, with no privilege.
 *
 * Both bind to port 0 and have no setting for a range. So the slots through which those libraries, and only those,
 * call bind() and listen() are pointed at the two functions below. They run on the libraries' own threads and must
 * never touch Python: the thread that holds the GIL may be waiting for them.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <errno.h>
#include <link.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#error "port_range knows the relocations of x86-64 and AArch64 only"
#endif

static const char *const LIBRARIES[] = {"libtorch_cpu", "libtorch_cuda", "libtorch_hip", "libgloo", "libnccl", "librccl"};

static atomic_uint range; /* low << 16 | high, or 0 for no range */
static atomic_uint refusals;

static void set_reuse(int fd, int on) { setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on); }

static in_port_t *port_of(struct sockaddr_storage *address) {
    if (address->ss_family == AF_INET) return &((struct sockaddr_in *)address)->sin_port;
    if (address->ss_family == AF_INET6) return &((struct sockaddr_in6 *)address)->sin6_port;
    return NULL;
}

static int is_stream(int fd) {
    int type = 0;
    socklen_t size = sizeof type;
    return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_STREAM;
}

/* Take a port on which only closed connections linger, as after a restart. With SO_REUSEADDR two ranks can both bind
 * it until one listens, so bind and listen happen under a lock: an abstract socket named after the port. */
static int take_over(int fd, const struct sockaddr *address, socklen_t size, unsigned port) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "ddp-guard-port-%u", port);
    int lock = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (lock < 0) return -1;
    int result = bind(lock, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length);
    if (result == 0) result = bind(fd, address, size);
    if (result == 0) result = listen(fd, SOMAXCONN);
    int reason = errno;
    close(lock);
    errno = reason;
    return result;
}

static int bind_in_range(int fd, const struct sockaddr *address, socklen_t size) {
    unsigned ends = atomic_load(&range), low = ends >> 16, high = ends & 0xffff;
    struct sockaddr_storage chosen = {0};
    if (!ends || !address || size > sizeof chosen) return bind(fd, address, size);
    memcpy(&chosen, address, size);
    in_port_t *field = port_of(&chosen);
    if (!field || *field != 0 || !is_stream(fd)) return bind(fd, address, size);

    const struct sockaddr *target = (struct sockaddr *)&chosen;
    for (int reuse = 0; reuse <= 1; reuse++) {
        set_reuse(fd, reuse);
        for (unsigned port = low; port <= high; port++) {
            *field = htons(port);
            if ((reuse ? take_over(fd, target, size, port) : bind(fd, target, size)) == 0) return 0;
            if (errno != EADDRINUSE) return -1;
        }
    }
    if (atomic_fetch_add(&refusals, 1) == 0)
        dprintf(STDERR_FILENO, "ddp-guard: every port of port_range %u-%u is in use. Widen the range.\n", low, high);
    errno = EADDRINUSE;
    return -1;
}

/* Connections inherit SO_REUSEADDR from their listener, and take_over() needs it on the closed ones. */
static int listen_in_range(int fd, int backlog) {
    if (listen(fd, backlog) != 0) return -1;
    unsigned ends = atomic_load(&range);
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    in_port_t *field = getsockname(fd, (struct sockaddr *)&own, &size) == 0 ? port_of(&own) : NULL;
    if (field && ntohs(*field) >= ends >> 16 && ntohs(*field) <= (ends & 0xffff)) set_reuse(fd, 1);
    return 0;
}

struct library {
    uintptr_t base, locked_from, locked_to; /* the loader makes the pages between these read-only (RELRO) */
    const ElfW(Sym) *symbols;
    const char *names;
};

struct outcome {
    int slots, error;
};

static int write_slot(const struct library *library, void **slot, void *function) {
    uintptr_t size = sysconf(_SC_PAGESIZE), page = (uintptr_t)slot & ~(size - 1);
    int locked = page >= (library->locked_from & ~(size - 1)) && page < (library->locked_to & ~(size - 1));
    if (locked && mprotect((void *)page, size, PROT_READ | PROT_WRITE) != 0) return -1;
    __atomic_store_n(slot, function, __ATOMIC_SEQ_CST);
    return locked ? mprotect((void *)page, size, PROT_READ) : 0;
}

static void redirect(const struct library *library, const ElfW(Rela) *table, size_t bytes, struct outcome *outcome) {
    for (size_t n = 0; table && n < bytes / sizeof *table; n++) {
        if (!IS_SLOT(ELF64_R_TYPE(table[n].r_info))) continue;
        const char *name = library->names + library->symbols[ELF64_R_SYM(table[n].r_info)].st_name;
        int is_bind = strcmp(name, "bind") == 0;
        if (!is_bind && strcmp(name, "listen") != 0) continue;
        void *function = is_bind ? (void *)bind_in_range : (void *)listen_in_range;
        if (write_slot(library, (void **)(library->base + table[n].r_offset), function) != 0)
            outcome->error = errno;
        else
            outcome->slots += is_bind;
    }
}

static int is_backend(const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (size_t n = 0; n < sizeof LIBRARIES / sizeof *LIBRARIES; n++)
        if (strncmp(name, LIBRARIES[n], strlen(LIBRARIES[n])) == 0) return 1;
    return 0;
}

static int visit(struct dl_phdr_info *info, size_t size, void *outcome) {
    (void)size;
    if (!info->dlpi_name || !is_backend(info->dlpi_name)) return 0;
    struct library library = {.base = info->dlpi_addr};
    const ElfW(Dyn) *entry = NULL;
    for (const ElfW(Phdr) *header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
        if (header->p_type == PT_DYNAMIC) entry = (const ElfW(Dyn) *)(library.base + header->p_vaddr);
        if (header->p_type == PT_GNU_RELRO) {
            library.locked_from = library.base + header->p_vaddr;
            library.locked_to = library.locked_from + header->p_memsz;
        }
    }
    const ElfW(Rela) *calls = NULL, *data = NULL;
    size_t call_bytes = 0, data_bytes = 0;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        /* glibc has already added the base to these addresses; musl has not. */
        uintptr_t address = entry->d_un.d_ptr < library.base ? library.base + entry->d_un.d_ptr : entry->d_un.d_ptr;
        switch (entry->d_tag) {
            case DT_SYMTAB: library.symbols = (const ElfW(Sym) *)address; break;
            case DT_STRTAB: library.names = (const char *)address; break;
            case DT_JMPREL: calls = (const ElfW(Rela) *)address; break;
            case DT_RELA: data = (const ElfW(Rela) *)address; break;
            case DT_PLTRELSZ: call_bytes = entry->d_un.d_val; break;
            case DT_RELASZ: data_bytes = entry->d_un.d_val; break;
        }
    }
    if (library.symbols && library.names) {
        redirect(&library, calls, call_bytes, outcome);
        redirect(&library, data, data_bytes, outcome);
    }
    return 0;
}

static PyObject *confine(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned short low, high;
    if (!PyArg_ParseTuple(arguments, "HH", &low, &high)) return NULL;
    struct outcome outcome = {0};
    atomic_store(&range, (unsigned)low << 16 | high);
    atomic_store(&refusals, 0);
    dl_iterate_phdr(visit, &outcome);
    errno = outcome.error;
    return outcome.error ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(outcome.slots);
}

static PyObject *state(PyObject *module, PyObject *nothing) {
    (void)module, (void)nothing;
    unsigned ends = atomic_load(&range);
    return Py_BuildValue("III", ends >> 16, ends & 0xffff, atomic_load(&refusals));
}

static PyMethodDef METHODS[] = {
    {"confine", confine, METH_VARARGS, "Set the range for the loaded backends; return how many bind slots they have."},
    {"state", state, METH_NOARGS, "Return the range's ends, and how often it has had no port left."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_bind", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__bind(void) { return PyModule_Create(&MODULE); }
