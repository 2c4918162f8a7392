/* senic: encrypted channels to other nodes, over all of their NICs at once.
 *
 * A call that fails returns a negative `senic_error`, and `senic_last_error` says more. Each pointer
 * must be valid for what the call does with it; a needed one that is NULL gives SENIC_E_INVALID. No
 * thread may be using a handle when it is closed. The child of a fork cannot use its parent's.
 *
 * cbindgen makes this file from src/c. */

#ifndef SENIC_H
#define SENIC_H

#include <stddef.h>
#include <stdint.h>

// The channel is sent before bulk channels, and on the fastest path.
#define SENIC_LATENCY 1

// Every byte is sent on two paths.
#define SENIC_REDUNDANT 2

// Nothing is resent. A message arrives whole or not at all.
#define SENIC_UNRELIABLE 4

// The bytes are tamper-proof, but readable on the wire.
#define SENIC_AUTHENTICATE 8

// The opening, and every later wait on the channel, returns `SENIC_E_INTERRUPTED` when a signal's
// handler runs on the waiting thread, even with `SA_RESTART`. That counts as a timeout does for what the
// call has done. Such waits sleep without spinning first, which makes a round trip slower.
#define SENIC_INTERRUPTIBLE 16

// What a call returns when it fails. Later releases may add more.
typedef enum senic_error {
  // Any other failure.
  SENIC_E_FAILED = -1,
  // A non-blocking call would have had to wait.
  SENIC_E_AGAIN = -2,
  // The timeout has passed, or the peer did not answer in time.
  SENIC_E_TIMED_OUT = -3,
  // An argument is invalid.
  SENIC_E_INVALID = -4,
  // senicd is not running.
  SENIC_E_NO_DAEMON = -5,
  // There is no peer of that name.
  SENIC_E_UNKNOWN_PEER = -6,
  // Nothing listens on that port, or the peer has no room for the channel.
  SENIC_E_REFUSED = -7,
  // The access rules forbid the request.
  SENIC_E_DENIED = -8,
  // The port has a listener already.
  SENIC_E_PORT_IN_USE = -9,
  // A limit on channels or memory is reached.
  SENIC_E_LIMIT = -10,
  // A write failed, as the other side has closed or this side has ended its stream.
  SENIC_E_CLOSED = -11,
  // The writer went away without ending its stream.
  SENIC_E_CUT_OFF = -12,
  // The peer was silent for longer than `peer_timeout`.
  SENIC_E_PEER_SILENT = -13,
  // The peer has stopped or restarted.
  SENIC_E_PEER_RESET = -14,
  // The local senicd has stopped, or has removed the peer.
  SENIC_E_ABORTED = -15,
  // The peer broke the protocol, or the shared memory was corrupted.
  SENIC_E_PROTOCOL = -16,
  // A signal has interrupted a wait that was asked to be interruptible.
  SENIC_E_INTERRUPTED = -17,
} senic_error;

// A connection to an application on a peer. One thread may read it while another writes.
typedef struct senic_channel senic_channel;

// Listens on a port for incoming channels.
typedef struct senic_listener senic_listener;

// This node's name and its peers' names, as they were at one moment.
typedef struct senic_node senic_node;

// Options for one channel. Zero is the default for each, so start from `{0}`.
typedef struct senic_options {
  // Bytes that can be in flight or unread in each direction.
  uint64_t window;
  // The name of a group of rails in the configuration, or NULL for all rails.
  const char *group;
  // Any of `SENIC_LATENCY`, `SENIC_REDUNDANT`, `SENIC_UNRELIABLE`, `SENIC_AUTHENTICATE` and
  // `SENIC_INTERRUPTIBLE`.
  uint32_t flags;
  // How long to wait for a peer that does not answer. The default is 8 s.
  uint32_t timeout_ms;
  // Must be zero.
  uint64_t reserved[4];
} senic_options;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Reads up to `len` bytes of the stream, and returns how many. Zero means that the stream has
// ended cleanly.
ptrdiff_t senic_read(struct senic_channel *channel, void *buffer, size_t len);

// Writes bytes as one message, and returns how many. It writes all of them, up to 1 GiB, unless a
// write timeout is set.
ptrdiff_t senic_write(struct senic_channel *channel, const void *bytes, size_t len);

// Sends one whole message, which may be empty. After `SENIC_E_AGAIN` or `SENIC_E_TIMED_OUT`
// nothing was sent. The exception is a message larger than the window: it is refused if the write
// timeout is 0, and a timeout half-way through it cuts the stream off.
int senic_send(struct senic_channel *channel, const void *message, size_t len);

// Receives one whole message, whose bytes stay valid until the next `senic_recv`. Returns 1, or 0
// at the clean end of the stream.
int senic_recv(struct senic_channel *channel, const void **message, size_t *len);

// Points `bytes` at the next unread bytes in the receive ring, without a copy. They stay valid
// until the next call that reads. Returns how many; zero means that the stream has ended cleanly.
ptrdiff_t senic_peek(struct senic_channel *channel, const void **bytes);

// Marks `len` of the bytes that `senic_peek` returned as read.
int senic_consume(struct senic_channel *channel, size_t len);

// Calls `fill` with free space in the send ring. `fill` returns how many bytes it wrote, and those
// are sent as one message. Returns that number. In `fill`, calls on the writing half fail.
ptrdiff_t senic_write_in_place(struct senic_channel *channel,
                               size_t (*fill)(void *context, void *space, size_t len),
                               void *context);

// Ends the stream cleanly. The other direction stays open.
int senic_shutdown(struct senic_channel *channel);

// Ends the stream cleanly, and waits until the other side has read it to its end.
int senic_finish(struct senic_channel *channel);

// Sets how long reading waits. As for `poll`, -1 is for ever, the default. With 0, a call that
// would wait returns `SENIC_E_AGAIN`.
int senic_set_read_timeout(struct senic_channel *channel, int timeout_ms);

// Sets how long writing waits. As for `poll`, -1 is for ever, the default. With 0, a call that
// would wait returns `SENIC_E_AGAIN`.
int senic_set_write_timeout(struct senic_channel *channel, int timeout_ms);

// A descriptor that becomes readable (POLLIN) when reading is worth trying again after
// `SENIC_E_AGAIN`. Do not close it.
int senic_read_fd(struct senic_channel *channel);

// A descriptor that becomes readable (POLLIN) when writing is worth trying again after
// `SENIC_E_AGAIN`. Do not close it.
int senic_write_fd(struct senic_channel *channel);

// The authenticated name of the node at the other end. The string is valid until the channel is
// closed.
const char *senic_peer(struct senic_channel *channel);

// On an accepted channel, the id of the user who opened it. Otherwise -1.
int64_t senic_peer_uid(struct senic_channel *channel);

// On an accepted channel, the name of the user who opened it, if the peer sent one. Otherwise
// NULL.
const char *senic_peer_user(struct senic_channel *channel);

// Frees the channel, which may be NULL. What was written is still delivered, but unless the stream
// was ended, its reader then gets `SENIC_E_CUT_OFF`.
void senic_close(struct senic_channel *channel);

// Returns a short description of an error code, as a static string.
const char *senic_strerror(int code);

// Returns the full message of this thread's last failure, with its object and cause. The string is
// valid until the thread's next failure.
const char *senic_last_error(void);

// Asks the daemon for the names of this node and its peers. `socket` is as for `senic_connect`.
int senic_node_get(const char *socket, struct senic_node **node);

// This node's name. The string is valid until `senic_node_free`.
const char *senic_node_name(const struct senic_node *node);

// The name of the peer with this index, from 0, or NULL if there are no more peers. The string is valid
// until `senic_node_free`.
const char *senic_node_peer(const struct senic_node *node,
                            size_t index);

// Frees the names, which may be NULL.
void senic_node_free(struct senic_node *node);

// Opens a channel to a port on a peer, or on this node. `socket` is the path of the daemon's control socket; NULL
// means `$SENIC_SOCKET`, or else the default path. `choices` may be NULL for the default options.
int senic_connect(const char *socket,
                  const char *peer,
                  uint16_t port,
                  const struct senic_options *choices,
                  struct senic_channel **channel);

// Listens on a port for channels from the peer named `from`, or from any peer if `from` is NULL.
// `socket` is as for `senic_connect`.
int senic_listen(const char *socket,
                 uint16_t port,
                 const char *from,
                 struct senic_listener **listener);

// Like `senic_listen`, on a free port that `senic_listener_port` then tells. To `senic_listen`, 0 is a
// port like any other.
int senic_listen_any(const char *socket,
                     const char *from,
                     struct senic_listener **listener);

// Returns the listener's port.
int senic_listener_port(struct senic_listener *listener);

// Accepts the next channel. As for `poll`, a timeout of -1 waits for ever, and 0 not at all.
int senic_accept(struct senic_listener *listener, int timeout_ms, struct senic_channel **channel);

// Like `senic_accept`, but the wait and the channel are as with `SENIC_INTERRUPTIBLE`.
int senic_accept_interruptible(struct senic_listener *listener,
                               int timeout_ms,
                               struct senic_channel **channel);

// Returns a descriptor that is readable while a channel waits to be accepted. Do not close it.
int senic_listener_fd(struct senic_listener *listener);

// Frees the port and the listener, which may be NULL.
void senic_listener_close(struct senic_listener *listener);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SENIC_H */
