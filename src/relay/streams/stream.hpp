// What a stream is, and how far the relay has got with it. Both are written under its Order lock.
#pragma once

#include "feed/source.hpp"
#include "feed/identity.hpp"

namespace trickle::relay {

/// A stream is a view in this schema. That gives it an owner, grants and a place in dumps.
inline constexpr const char *streams_schema = "trickle_streams";

/// A row of the table `stream`, which explains the fields.
struct Stream {
    /// Also the consumer whose cursor says what has been put in order.
    Oid view;
    pg::Vector<Oid> tables = {};
    const char *publication = nullptr;
    Datum resume_window = 0;
    feed::ConsumerId window_consumer = InvalidOid;
    std::optional<pg::Vector<const char *>> restored_tables = {};

    const char *name() const { return get_rel_name(view); }
};

/// The default for a null pointer.
Datum parse_resume_window(const char *text);

std::optional<Stream> find_stream(Oid view, Snapshot snapshot = nullptr);
std::optional<Stream> find_stream(const char *name);
pg::Vector<Stream> all_streams();
/// Makes a consumer of a new stream, and one of its resume window, which it returns.
feed::ConsumerId add_stream_consumers(Oid view);
void store_stream(const Stream &stream);

/// A row of the table `progress`.
struct Progress {
    Oid stream;
    int64 epoch = 0;
    feed::Identity identity = {};
    int64 head = 0;
    int64 changes = 0;
    int64 bytes = 0;
    XLogRecPtr commit_lsn = InvalidXLogRecPtr;
    int64 retained_after = 0;
    int64 window_after = 0;
    int64 restarted_at = 0;
    const char *restart_reason = nullptr;
    const char *error = nullptr;
    bool is_denied = false;
    TimestampTz retained_since = DT_NOBEGIN;
    pg::Vector<const char *> standbys = {};

    /// Changes have been lost, and the capture has yet to be mended.
    bool is_broken() const { return restarted_at > head; }
};

/// All zeros for a stream that has yet to capture.
Progress get_progress(Oid stream, Snapshot snapshot = nullptr);
void store_progress(const Progress &progress);

void remove_stream_rows(Oid view);

/// Raises unless the current role has been granted SELECT on the stream's view. A reader gets rows past their row
/// security, and can acknowledge for any group, so pg_read_all_data does not do.
void require_reader(Oid stream);
void require_stream_owner(Oid stream);

} // namespace trickle::relay
