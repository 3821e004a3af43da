// What a database's decoder and those who wait for it share. All of it is hints: the slot's record is the truth.
#pragma once

#include "feed/source.hpp"
#include "pg/shared_memory.hpp"

namespace trickle::feed {

/// Call only while the library is being preloaded.
void request_decoder_memory();

/// Whether this server can run a decoder at all.
bool can_decode();
/// Unless the database has one. Returns false if the server has no room for it.
bool start_decoder(Oid database);
/// For a source that is waiting to be switched, in case the decoder has ended before it had a slot.
void remind_decoder();
/// Returns once it has let go of its slot. If it had one, the launcher starts another.
void stop_decoder(Oid database);

/// The origin of the slot that the decoder is working from; empty until it is.
std::optional<XLogRecPtr> decoded_origin();
/// Starts the decoder if need be, and waits for that, but not for long.
std::optional<XLogRecPtr> await_decoder();

enum class Drain {
    Done,
    /// The slot no longer has the source's changes.
    Lost,
    /// The decoder cannot start, or is stuck.
    Stalled,
};

/// Waits until the buffer has the changes of every transaction that `frontier` sees. It only waits under WAL capture.
Drain drain(const Source &source, const core::Frontier &frontier);

/// The decoder's own side.
class DecoderPost {
  public:
    /// Null if the database has a decoder already. The post is given up when the process exits.
    static DecoderPost *take(Oid database);
    void leave();

    void show_progress() { pg_atomic_write_u32(&progress_, pg_atomic_read_u32(&progress_) + 1); }
    XLogRecPtr wanted() const;
    void publish(XLogRecPtr origin, XLogRecPtr drained);

  private:
    friend struct Posts;

    struct Status {
        /// Invalid while the post is free.
        Oid database;
        pid_t pid;
        Latch *latch;
        XLogRecPtr origin;
        XLogRecPtr wanted;
        XLogRecPtr drained;
    } status_;
    pg_atomic_uint32 progress_;
    ConditionVariable published_;
};

} // namespace trickle::feed
