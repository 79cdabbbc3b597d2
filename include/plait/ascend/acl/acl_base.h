/* Programs include this part of the interface by its own name. */
#include "acl/acl.h"
