// The tables of a database that may be refreshed, and what wakes them. A worker reads it from the catalog, and sends it
// to the launcher.
#pragma once

#include "core/scheduling/agenda.hpp"
#include "pg/memory.hpp"

namespace trickle::scheduler {

struct Timetable {
    pg::Vector<core::Agenda::Table> tables;
    /// For each table, the sources that it subscribes to; and apart, those of which a router tells it.
    pg::Vector<pg::Vector<Oid>> sources, routed;

    /// In a transaction. It has no tables if none has a timed schedule.
    static std::string_view read_and_pack();
    static Timetable unpack(std::string_view bytes);

    /// What `previous` knew of the same tables carries over.
    core::Agenda *make_agenda(const core::Agenda *previous) const;
};

} // namespace trickle::scheduler
