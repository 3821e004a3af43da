#include "pg/server.hpp"
