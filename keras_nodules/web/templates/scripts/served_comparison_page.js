// The entry point of a comparison's page in the reading room. api.js clears the page when the reader signs out.

import "scripts/api.js";
import "scripts/comparison_page.js";
